#include "listeners.h"

#include <errno.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "../common/system.h"
#include "channel.h"
#include "loop.h"
#include "sha256.h"

enum { MAX_CONNECTIONS = 64, KEY_SIZE = 32 };
enum { INPUT, OUTPUT, HELPER_PIPE, PASSED_FDS };

static int listener = -1, join_socket = -1;
static char secret[KEY_SIZE];

struct join {
    char key[KEY_SIZE];
    struct iovec body;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(PASSED_FDS * sizeof(int))];
    struct msghdr message;
};

static void init_join(struct join *join) {
    *join = (struct join){.body = {join->key, KEY_SIZE}};
    join->message.msg_iov = &join->body;
    join->message.msg_iovlen = 1;
    join->message.msg_control = join->control;
    join->message.msg_controllen = sizeof join->control;
}

static bool is_key(const char *key) {
    if (!key || strlen(key) != KEY_SIZE) return fail_with(EINVAL);
    return true;
}

/* Names an abstract socket after the key's hash, since guests in attached containers may share a network. */
static socklen_t join_address(const char *key, struct sockaddr_un *address) {
    struct sha256 hash;
    uint8_t digest[SHA256_SIZE];
    unsigned long long tag;
    sha256_start(&hash);
    sha256_add(&hash, key, KEY_SIZE);
    sha256_finish(&hash, digest);
    memcpy(&tag, digest, sizeof tag);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "sandyard-guest-%016llx", tag);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

bool listeners_use_socket(int fd) {
    listener = fd;
    return set_nonblocking(listener);
}

bool listeners_use_stdio(void) {
    if (!set_nonblocking(STDIN_FILENO) || !set_nonblocking(STDOUT_FILENO)) return false;
    connection_add(STDIN_FILENO, STDOUT_FILENO, -1);
    return true;
}

bool listeners_accept_joins(const char *key) {
    if (!is_key(key)) return false;
    memcpy(secret, key, KEY_SIZE);
    join_socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    struct sockaddr_un address;
    socklen_t size = join_address(key, &address);
    return join_socket >= 0 && bind(join_socket, (const struct sockaddr *)&address, size) == 0;
}

static int connect_to_guest(const char *key) {
    if (!is_key(key)) return -1;
    struct sockaddr_un address;
    socklen_t size = join_address(key, &address);
    int sender = socket(AF_UNIX, SOCK_DGRAM, 0);
    if (sender >= 0 && connect(sender, (const struct sockaddr *)&address, size) < 0) close_fd(&sender);
    return sender;
}

bool listeners_reach(const char *key) {
    int sender = connect_to_guest(key);
    bool reached = sender >= 0;
    close_fd(&sender);
    return reached;
}

bool listeners_join(const char *key) {
    int helper_pipe[2];
    int sender = connect_to_guest(key);
    if (sender < 0 || pipe(helper_pipe) < 0) return false;
    struct join join;
    init_join(&join);
    memcpy(join.key, key, KEY_SIZE);
    const int fds[PASSED_FDS] = {STDIN_FILENO, STDOUT_FILENO, helper_pipe[1]};
    struct cmsghdr *control = CMSG_FIRSTHDR(&join.message);
    *control = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fds), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(control), fds, sizeof fds);
    char byte;
    return sendmsg(sender, &join.message, 0) == KEY_SIZE && close(helper_pipe[1]) == 0 &&
           read(helper_pipe[0], &byte, 1) == 0;
}

static void accept_connection(void *unused) {
    (void)unused;
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0 && connections_count() < MAX_CONNECTIONS) connection_add(fd, fd, -1);
    else close_fd(&fd);
}

static bool is_secret(const char key[KEY_SIZE]) {
    int difference = 0;
    for (size_t i = 0; i < KEY_SIZE; i++) difference |= key[i] ^ secret[i];
    return difference == 0;
}

/* The workload can write to this socket too, so nothing is accepted without the key. */
static void receive_join(void *unused) {
    (void)unused;
    struct join join;
    init_join(&join);
    ssize_t size = recvmsg(join_socket, &join.message, MSG_CMSG_CLOEXEC);
    struct cmsghdr *control = size < 0 ? NULL : CMSG_FIRSTHDR(&join.message);
    if (!control || control->cmsg_type != SCM_RIGHTS) return;
    int fds[sizeof join.control / sizeof(int)];
    size_t count = (control->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    memcpy(fds, CMSG_DATA(control), count * sizeof(int));
    if (size == KEY_SIZE && is_secret(join.key) && count == PASSED_FDS && connections_count() < MAX_CONNECTIONS &&
        set_nonblocking(fds[INPUT]) && set_nonblocking(fds[OUTPUT]))
        connection_add(fds[INPUT], fds[OUTPUT], fds[HELPER_PIPE]);
    else
        while (count > 0) close_fd(&fds[--count]);
}

void listeners_turn(void) {
    loop_watch(listener, POLLIN, accept_connection, NULL);
    loop_watch(join_socket, POLLIN, receive_join, NULL);
}
