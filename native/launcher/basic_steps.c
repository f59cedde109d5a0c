/* Implements the steps for files, sockets and the sandbox's own settings. */
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/netlink.h"
#include "../common/system.h"
#include "plan.h"

/* sandbox CLONE_FLAGS STARTUP_MS LIFETIME_MS */
static bool describe_sandbox(char **arguments) {
    sandbox.namespaces = strtoul(arguments[0], NULL, 10);
    sandbox.startup_ms = atoll(arguments[1]);
    sandbox.lifetime_ms = atoll(arguments[2]);
    return true;
}

/* chdir PATH */
static bool change_folder(char **arguments) { return chdir(arguments[0]) == 0; }

/* mkdir PATH [OCTAL_MODE] */
static bool make_folder(char **arguments) {
    return make_folders(arguments[0], arguments[1] ? (mode_t)strtoul(arguments[1], NULL, 8) : 0755);
}

/* chown PATH ID */
static bool change_owner(char **arguments) {
    unsigned id = (unsigned)strtoul(arguments[1], NULL, 10);
    return lchown(arguments[0], id, id) == 0;
}

/* symlink TARGET PATH */
static bool make_link(char **arguments) { return symlink(arguments[0], arguments[1]) == 0; }

/* fifo PATH OCTAL_MODE */
static bool make_fifo(char **arguments) {
    mode_t mode = (mode_t)strtoul(arguments[1], NULL, 8);
    return mkfifo(arguments[0], mode) == 0 && chmod(arguments[0], mode) == 0;
}

/* write PATH TEXT */
static bool write_file(char **arguments) {
    int fd = open(arguments[0], O_WRONLY | O_CLOEXEC);
    bool ok = fd >= 0 && write_all(fd, arguments[1], strlen(arguments[1]));
    close_fd(&fd);
    return ok;
}

/* replace PATH TEXT: makes a new file, whatever was there. */
static bool replace_file(char **arguments) {
    if (!make_parents(arguments[0]) || (unlink(arguments[0]) < 0 && errno != ENOENT)) return false;
    return mknod(arguments[0], S_IFREG | 0644, 0) == 0 && write_file(arguments);
}

/* open SLOT PATH */
static bool open_file(char **arguments) { return slot_set(arguments[0], open(arguments[1], O_RDONLY | O_CLOEXEC)); }

/* create SLOT PATH */
static bool create_file(char **arguments) {
    return slot_set(arguments[0], open(arguments[1], O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
}

/* writable PATH: checks a folder, since an overlay that cannot use its upper folder silently mounts read-only. */
static bool check_writable(char **arguments) { return access(arguments[0], W_OK) == 0; }

/* remove PATH */
static bool remove_path(char **arguments) { return remove_tree(arguments[0], true) || errno == ENOENT; }

/* keep-if PATH: if there is such a file, writes its file system to disk and ends the phase. */
static bool keep_if(char **arguments) {
    sandbox.kept = access(arguments[0], F_OK) == 0 || errno != ENOENT;
    int folder = sandbox.kept ? open(".", O_RDONLY | O_CLOEXEC) : -1;
    bool ok = !sandbox.kept || syscall(SYS_syncfs, folder) == 0;
    close_fd(&folder);
    return ok;
}

/* remove-cgroup PATH: retries, since a cgroup stays busy for a moment after its last process has been killed. */
static bool remove_cgroup(char **arguments) {
    for (int tries = 0; rmdir(arguments[0]) < 0 && errno != ENOENT; tries++) {
        if (errno != EBUSY || tries == 1000) return false;
        usleep(5000);
    }
    return true;
}

/* listen SLOT PATH */
static bool listen_at(char **arguments) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(arguments[1]) >= sizeof address.sun_path) return fail_with(ENAMETOOLONG);
    strcpy(address.sun_path, arguments[1]);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return slot_set(arguments[0], fd) && bind(fd, (struct sockaddr *)&address, sizeof address) == 0 &&
           listen(fd, 64) == 0;
}

/* hostname NAME */
static bool set_hostname(char **arguments) { return sethostname(arguments[0], strlen(arguments[0])) == 0; }

/* loopback */
static bool raise_loopback(char **arguments) {
    (void)arguments;
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool ok = fd >= 0 && ioctl(fd, SIOCSIFFLAGS, &request) == 0;
    close_fd(&fd);
    return ok;
}

/* netlink PROTOCOL HEX */
static bool send_netlink(char **arguments) { return netlink_send(arguments[0], arguments[1]); }

const struct verb basic_verbs[] = {
    {"sandbox", 3, describe_sandbox}, {"chdir", 1, change_folder},
    {"mkdir", 1, make_folder},        {"chown", 2, change_owner},
    {"symlink", 2, make_link},        {"write", 2, write_file},
    {"open", 2, open_file},           {"writable", 1, check_writable},
    {"remove", 1, remove_path},       {"remove-cgroup", 1, remove_cgroup},
    {"listen", 2, listen_at},         {"hostname", 1, set_hostname},
    {"loopback", 0, raise_loopback},  {"netlink", 2, send_netlink},
    {"replace", 2, replace_file},     {"create", 2, create_file},
    {"keep-if", 1, keep_if},          {"fifo", 2, make_fifo},
    {NULL, 0, NULL},
};
