/* Implements the steps that a remote server needs to inspect files and to manage sandboxes' folders.
 *
 * What they find is printed as "item OWN_MODE MODE WRITABLE MTIME_MS PATH_SIZE DATA_SIZE", a newline, the path and
 * the data. MODE is that of what a link leads to, or 0. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "../common/system.h"
#include "multiplexer.h"
#include "plan.h"

static char data[4 << 20];

static bool print_item(const char *path, ssize_t size) {
    struct stat own, status;
    if (size < 0 || lstat(path, &own) < 0) return false;
    if (stat(path, &status) < 0) status = (struct stat){0};
    long long modified = (long long)status.st_mtim.tv_sec * 1000 + status.st_mtim.tv_nsec / 1000000;
    return dprintf(STDOUT_FILENO, "item %u %u %d %lld %zu %zd\n%s", own.st_mode, status.st_mode,
                   access(path, W_OK) == 0, modified, strlen(path), size, path) > 0 &&
           write_all(STDOUT_FILENO, data, (size_t)size);
}

static ssize_t load_file(const char *path, size_t limit) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ssize_t size = 0, got = fd < 0 ? -1 : 1;
    /* It reads in small pieces, since /proc/sys refuses a large read. */
    while (got > 0 && (size_t)size < limit) {
        got = read(fd, data + size, MIN(limit - (size_t)size, 16384));
        size += got;
    }
    close_fd(&fd);
    return got < 0 ? -1 : size;
}

static ssize_t load_names(const char *path, size_t limit) {
    DIR *listing = opendir(path);
    if (!listing) return -1;
    size_t size = 0;
    struct dirent *entry;
    while ((entry = readdir(listing)) && size + strlen(entry->d_name) < limit)
        if (!is_dot_or_dot_dot(entry->d_name)) size = (size_t)(stpcpy(data + size, entry->d_name) + 1 - data);
    closedir(listing);
    if (!entry) return (ssize_t)size;
    errno = EFBIG;
    return -1;
}

/* show PATH LIMIT: prints a file's first bytes, or a folder's names, each ended by a NUL. It prints nothing for a
 * missing path. */
static bool show(char **arguments) {
    const char *path = arguments[0];
    size_t limit = MIN(strtoul(arguments[1], NULL, 10), sizeof data);
    struct stat status;
    if (stat(path, &status) < 0) return errno == ENOENT || errno == ENOTDIR;
    if (limit && S_ISDIR(status.st_mode)) return print_item(path, load_names(path, limit));
    return print_item(path, limit && S_ISREG(status.st_mode) ? load_file(path, limit) : 0);
}

static void walk_public(const char *path, int depth, bool files) {
    struct stat status;
    if (lstat(path, &status) < 0 || !(status.st_mode & S_IROTH)) return;
    if (files && S_ISLNK(status.st_mode)) print_item(path, readlink(path, data, sizeof data));
    if (files && S_ISREG(status.st_mode) && (size_t)status.st_size <= sizeof data)
        print_item(path, load_file(path, sizeof data));
    if (!S_ISDIR(status.st_mode) || !(status.st_mode & S_IXOTH) || !print_item(path, 0) || depth == 0) return;
    DIR *listing = opendir(path);
    for (struct dirent *entry; listing && (entry = readdir(listing));) {
        char child[PATH_MAX];
        if (!is_dot_or_dot_dot(entry->d_name) && (files || entry->d_type == DT_DIR || entry->d_type == DT_UNKNOWN) &&
            snprintf(child, sizeof child, "%s/%s", path, entry->d_name) < (int)sizeof child)
            walk_public(child, depth - 1, files);
    }
    if (listing) closedir(listing);
}

/* survey PATH DEPTH [files]: prints the folders that everyone may read, and optionally such files and links with their
 * contents. */
static bool survey(char **arguments) {
    walk_public(arguments[0], atoi(arguments[1]), arguments[2] != NULL);
    return true;
}

/* attribute PATH NAME */
static bool show_attribute(char **arguments) {
    return print_item(arguments[0], getxattr(arguments[0], arguments[1], data, 65536));
}

/* describe PATH: prints an item whose data is "UID GID CPUS MEMORY FREE_DISK TIME_MS". */
static bool describe(char **arguments) {
    cpu_set_t cpus;
    struct sysinfo system;
    struct statvfs disk;
    if (sched_getaffinity(0, sizeof cpus, &cpus) < 0 || sysinfo(&system) < 0 || statvfs(arguments[0], &disk) < 0)
        return false;
    return print_item(arguments[0],
                      snprintf(data, sizeof data, "%u %u %d %llu %llu %lld", geteuid(), getegid(), CPU_COUNT(&cpus),
                               (unsigned long long)system.totalram * system.mem_unit,
                               (unsigned long long)disk.f_bavail * disk.f_frsize, (long long)clock_ms(CLOCK_REALTIME)));
}

/* Waits for input or the timeout. Fails with EPIPE if stdout loses its reader. */
static bool await_event(int fd, int milliseconds) {
    struct pollfd events[] = {{fd, POLLIN, 0}, {STDOUT_FILENO, 0, 0}};
    if (poll(events, COUNT(events), milliseconds) < 0) return false;
    if (events[1].revents) return fail_with(EPIPE);
    return true;
}

/* ask SOCKET LINE: sends a line of supervise.h to the launcher that has locked the working folder, prints its answer
 * and exits. With no such launcher, or once that has exited, it takes the lock for good. */
static bool ask(char **arguments) {
    int folder = open(".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (int pause = 1; folder >= 0 && flock(folder, LOCK_EX | LOCK_NB) < 0; pause = MIN(2 * pause, 100)) {
        if (errno != EWOULDBLOCK) return false;
        int control = connect_to(arguments[0]);
        if (control >= 0 && dprintf(control, "%s\n", arguments[1]) > 0 && !await_event(control, -1)) return false;
        ssize_t size = control < 0 ? 0 : read(control, data, 1024);
        if (size > 0) _exit(!write_all(STDOUT_FILENO, data, (size_t)size));
        close_fd(&control);
        if (!await_event(-1, pause)) return false;
    }
    return folder >= 0;
}

/* new-folder PATH: makes a folder, and fails if it exists. */
static bool make_new_folder(char **arguments) { return mkdir(arguments[0], 0700) == 0; }

/* save PATH TEXT [durably] */
static bool save(char **arguments) {
    int fd = open(arguments[0], O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    bool ok = fd >= 0 && write_all(fd, arguments[1], strlen(arguments[1])) && (!arguments[2] || fsync(fd) == 0);
    close_fd(&fd);
    return ok;
}

/* rename PATH NEW_PATH */
static bool rename_path(char **arguments) { return rename(arguments[0], arguments[1]) == 0; }

/* claim NAME: holds that abstract socket address until the launcher exits. */
static bool claim(char **arguments) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t size = strlen(arguments[0]);
    if (size >= sizeof address.sun_path) return fail_with(ENAMETOOLONG);
    memcpy(address.sun_path + 1, arguments[0], size);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    size += offsetof(struct sockaddr_un, sun_path) + 1;
    return fd >= 0 && bind(fd, (struct sockaddr *)&address, (socklen_t)size) == 0;
}

/* dismiss PID WORD: kills that process if the word is among its arguments, and waits for its end. */
static bool kill_if_matching(char **arguments) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/cmdline", atoi(arguments[0]));
    int process = (int)syscall(SYS_pidfd_open, atoi(arguments[0]), 0);
    ssize_t size = process < 0 ? -1 : load_file(path, 2 * PATH_MAX);
    if (size <= 0 || !memmem(data, (size_t)size, arguments[1], strlen(arguments[1]))) return true;
    return syscall(SYS_pidfd_send_signal, process, SIGKILL, NULL, 0) == 0 ? await_event(process, -1) : errno == ESRCH;
}

const struct verb remote_verbs[] = {
    {"show", 2, show},
    {"survey", 2, survey},
    {"attribute", 2, show_attribute},
    {"describe", 1, describe},
    {"ask", 2, ask},
    {"new-folder", 1, make_new_folder},
    {"save", 2, save},
    {"rename", 2, rename_path},
    {"claim", 1, claim},
    {"dismiss", 2, kill_if_matching},
    {NULL, 0, NULL},
};
