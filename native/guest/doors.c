#include "doors.h"

#include <errno.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "../common/system.h"
#include "channel.h"
#include "loop.h"

enum { MOST_CONNECTIONS = 64, KEY_SIZE = 32 };
enum { INPUT, OUTPUT, TETHER, HANDED };

#define MAILBOX_NAME "\0sandyard-guest"
static const struct sockaddr_un MAILBOX = {AF_UNIX, MAILBOX_NAME};
static const socklen_t MAILBOX_SIZE = offsetof(struct sockaddr_un, sun_path) + sizeof MAILBOX_NAME - 1;

static int listener = -1, mailbox = -1;
static char secret[KEY_SIZE];

struct letter {
    char key[KEY_SIZE];
    struct iovec body;
    _Alignas(struct cmsghdr) char enclosure[CMSG_SPACE(HANDED * sizeof(int))];
    struct msghdr message;
};

static void begin_letter(struct letter *letter) {
    *letter = (struct letter){.body = {letter->key, KEY_SIZE}};
    letter->message.msg_iov = &letter->body;
    letter->message.msg_iovlen = 1;
    letter->message.msg_control = letter->enclosure;
    letter->message.msg_controllen = sizeof letter->enclosure;
}

static bool is_key(const char *key) { return errno = EINVAL, key && strlen(key) == KEY_SIZE; }

bool doors_listen(int fd) { return set_nonblocking(listener = fd); }

bool doors_use_streams(void) {
    if (!set_nonblocking(STDIN_FILENO) || !set_nonblocking(STDOUT_FILENO)) return false;
    connection_add(STDIN_FILENO, STDOUT_FILENO, -1);
    return true;
}

bool doors_open_mailbox(const char *key) {
    if (!is_key(key)) return false;
    memcpy(secret, key, KEY_SIZE);
    mailbox = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return mailbox >= 0 && bind(mailbox, (const struct sockaddr *)&MAILBOX, MAILBOX_SIZE) == 0;
}

bool doors_hand_over(const char *key) {
    int tether[2], sender = socket(AF_UNIX, SOCK_DGRAM, 0);
    if (sender < 0 || pipe(tether) < 0 || !is_key(key)) return false;
    struct letter letter;
    begin_letter(&letter);
    memcpy(letter.key, key, KEY_SIZE);
    const int fds[HANDED] = {STDIN_FILENO, STDOUT_FILENO, tether[1]};
    struct cmsghdr *enclosure = CMSG_FIRSTHDR(&letter.message);
    *enclosure = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fds), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(enclosure), fds, sizeof fds);
    char byte;
    return connect(sender, (const struct sockaddr *)&MAILBOX, MAILBOX_SIZE) == 0 &&
           sendmsg(sender, &letter.message, 0) == KEY_SIZE && close(tether[1]) == 0 && read(tether[0], &byte, 1) == 0;
}

static void accept_connection(void *unused) {
    (void)unused;
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0 && connections_count() < MOST_CONNECTIONS) connection_add(fd, fd, -1);
    else close_fd(&fd);
}

static bool is_secret(const char key[KEY_SIZE]) {
    int difference = 0;
    for (size_t i = 0; i < KEY_SIZE; i++) difference |= key[i] ^ secret[i];
    return difference == 0;
}

/* The workload can write to the mailbox too. */
static void open_letter(void *unused) {
    (void)unused;
    struct letter letter;
    begin_letter(&letter);
    ssize_t size = recvmsg(mailbox, &letter.message, MSG_CMSG_CLOEXEC);
    struct cmsghdr *enclosure = size < 0 ? NULL : CMSG_FIRSTHDR(&letter.message);
    if (!enclosure || enclosure->cmsg_type != SCM_RIGHTS) return;
    int fds[sizeof letter.enclosure / sizeof(int)];
    size_t count = (enclosure->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    memcpy(fds, CMSG_DATA(enclosure), count * sizeof(int));
    if (size == KEY_SIZE && is_secret(letter.key) && count == HANDED && connections_count() < MOST_CONNECTIONS &&
        set_nonblocking(fds[INPUT]) && set_nonblocking(fds[OUTPUT]))
        connection_add(fds[INPUT], fds[OUTPUT], fds[TETHER]);
    else
        while (count > 0) close_fd(&fds[--count]);
}

void doors_turn(void) {
    loop_watch(listener, POLLIN, accept_connection, NULL);
    loop_watch(mailbox, POLLIN, open_letter, NULL);
}
