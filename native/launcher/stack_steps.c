/* Implements the steps that make a sandbox a service of a stack: its networks, and the first files of its volumes. */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/filling.h"
#include "../common/netlink.h"
#include "../common/system.h"
#include "plan.h"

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

/* fill SLOT PATH: gives a volume that is empty the contents, owner and mode of that folder, if there is one. */
static bool fill_volume(char **arguments) {
    bool ok = fill_if_empty(slot_get(arguments[0]), arguments[1]);
    slot_close(arguments[0]);
    return ok;
}

const struct verb stack_verbs[] = {
    {"hub", 0, hold_hub},
    {"netlink-from-outside", 1, send_from_outside},
    {"fill", 2, fill_volume},
    {NULL, 0, NULL},
};
