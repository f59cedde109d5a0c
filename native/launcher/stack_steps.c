/* Implements the steps that make a sandbox a service of a stack: its networks, and the first files of its volumes. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/netlink.h"
#include "../common/system.h"
#include "plan.h"

enum { MAX_DEPTH = 255 };

static int open_network_of(pid_t pid) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/ns/net", pid);
    return open(path, O_RDONLY | O_CLOEXEC);
}

/* The namespace belongs to a user namespace of its own, over which no sandbox has any power. */
static int new_network(void) {
    pid_t parent = getpid();
    pid_t holder = (pid_t)syscall(SYS_clone, CLONE_NEWUSER | CLONE_NEWNET | SIGCHLD, NULL, NULL, NULL, NULL);
    if (holder == 0) {
        while (getppid() == parent) sleep(1);
        _exit(0);
    }
    if (holder < 0) return -1;
    int network = open_network_of(holder);
    if (kill(holder, SIGKILL) < 0 || waitpid(holder, NULL, 0) < 0) close_fd(&network);
    return network;
}

/* hub [DESCRIPTOR]: holds that network namespace, or else a new one, as descriptor 0. A namespace lasts for as long as
 * anybody holds it, so the hub ends by itself with the last launcher of its stack. */
static bool hold_hub(char **arguments) {
    int network = arguments[0] ? atoi(arguments[0]) : new_network();
    sandbox.has_hub = network >= 0 && dup2(network, HUB_FD) == HUB_FD;
    close_fd(&network);
    return sandbox.has_hub;
}

/* A socket belongs to the namespace in which it is made. A child that shares our descriptors goes there to make it. */
static int open_netlink_of_sandbox(void) {
    int status, network = open_network_of(sandbox.pid);
    pid_t child = network < 0 ? -1 : (pid_t)syscall(SYS_clone, CLONE_FILES | SIGCHLD, NULL, NULL, NULL, NULL);
    if (child == 0) {
        bool is_inside = setns(sandbox.user_namespace, CLONE_NEWUSER) == 0 && setns(network, CLONE_NEWNET) == 0;
        int fd = is_inside ? socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, 0) : -1;
        _exit(fd >= 0 && dup3(fd, network, O_CLOEXEC) >= 0 && close(fd) == 0 ? 0 : errno);
    }
    if (child < 0 || waitpid(child, &status, 0) < 0) {
        close_fd(&network);
    } else if (status != 0) {
        errno = WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
        close_fd(&network);
    }
    return network;
}

/* netlink-from-outside HEX...: sends routing messages to the sandbox's network namespace. They have the launcher's
 * rights, which cover the hub too. */
static bool send_from_outside(char **arguments) {
    int fd = open_netlink_of_sandbox();
    bool ok = fd >= 0;
    for (; ok && *arguments; arguments++) {
        size_t size;
        uint8_t *message = from_hex(*arguments, &size);
        ok = netlink_exchange(fd, message, size);
        free(message);
    }
    close_fd(&fd);
    return ok;
}

/* An owner that the sandbox does not have is passed over, as it is when an image is unpacked. */
static bool copy_metadata(int folder, const char *name, const struct stat *like) {
    const struct timespec times[] = {like->st_atim, like->st_mtim};
    return (fchownat(folder, name, like->st_uid, like->st_gid, AT_SYMLINK_NOFOLLOW) == 0 || errno == EINVAL) &&
           (S_ISLNK(like->st_mode) || fchmodat(folder, name, like->st_mode & 07777, 0) == 0) &&
           utimensat(folder, name, times, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool copy_file(int from, int to, const char *name) {
    int source = openat(from, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    int target = source < 0 ? -1 : openat(to, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    ssize_t sent = -1;
    while (target >= 0 && (sent = sendfile(target, source, NULL, 1 << 30)) > 0) {}
    close_fd(&source);
    close_fd(&target);
    return sent == 0;
}

static bool copy_link(int from, int to, const char *name) {
    char target[PATH_MAX + 1] = "";
    return readlinkat(from, name, target, PATH_MAX) > 0 && symlinkat(target, to, name) == 0;
}

static DIR *list_folder(int parent, const char *name, int flags) {
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing) close_fd(&fd);
    return listing;
}

static bool copy_contents(DIR *listing, int to, int depth);

static bool copy_folder(int from, int to, const char *name, int depth) {
    if (depth == MAX_DEPTH) return fail_with(ELOOP);
    DIR *listing = mkdirat(to, name, 0700) < 0 ? NULL : list_folder(from, name, O_NOFOLLOW);
    int target = listing ? openat(to, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC) : -1;
    bool ok = target >= 0 && copy_contents(listing, target, depth + 1);
    close_fd(&target);
    if (listing) closedir(listing);
    return ok;
}

static bool copy_contents(DIR *listing, int to, int depth) {
    int from = dirfd(listing);
    for (struct dirent *entry; (entry = next_entry(listing));) {
        const char *name = entry->d_name;
        struct stat status;
        if (is_dot_or_dot_dot(name)) continue;
        if (fstatat(from, name, &status, AT_SYMLINK_NOFOLLOW) < 0) return false;
        bool made;
        if (S_ISDIR(status.st_mode)) made = copy_folder(from, to, name, depth);
        else if (S_ISREG(status.st_mode)) made = copy_file(from, to, name);
        else if (S_ISLNK(status.st_mode)) made = copy_link(from, to, name);
        else if (S_ISFIFO(status.st_mode)) made = mkfifoat(to, name, 0600) == 0;
        else continue;
        if (!made || !copy_metadata(to, name, &status)) return false;
    }
    return errno == 0;
}

static bool is_empty(int folder) {
    DIR *listing = list_folder(folder, ".", 0);
    struct dirent *entry = NULL;
    while (listing && (entry = next_entry(listing)) && is_dot_or_dot_dot(entry->d_name)) {}
    if (listing) closedir(listing);
    return listing && !entry;
}

/* fill SLOT PATH: gives a volume that is empty the contents, owner and mode of that folder, if there is one. */
static bool fill_volume(char **arguments) {
    int volume = slot_get(arguments[0]);
    struct stat status;
    DIR *listing = is_empty(volume) ? list_folder(AT_FDCWD, arguments[1], 0) : NULL;
    bool ok = !listing || (fstat(dirfd(listing), &status) == 0 && copy_contents(listing, volume, 0) &&
                           copy_metadata(volume, ".", &status));
    if (listing) closedir(listing);
    slot_close(arguments[0]);
    return ok;
}

const struct verb stack_verbs[] = {
    {"hub", 0, hold_hub},
    {"netlink-from-outside", 1, send_from_outside},
    {"fill", 2, fill_volume},
    {NULL, 0, NULL},
};
