#include "worker.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../common/system.h"
#include "disk_watch.h"
#include "loop.h"
#include "operations.h"
#include "pause.h"
#include "user.h"

/* The socket keeps message boundaries. A message from the worker is a frame type and a payload. */
enum { MESSAGE = 64 * 1024 };

struct buffer worker_output;

static void send_message(enum frame_type type, const uint8_t *payload, size_t size) {
    uint8_t first = (uint8_t)type;
    struct iovec parts[] = {{&first, 1}, {(void *)payload, size}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
    while (sendmsg(WORKER_SOCKET, &message, MSG_NOSIGNAL) < 0)
        if (errno != EINTR) exit(1);
}

static void send_output(size_t min_size) {
    while (buffer_size(&worker_output) >= min_size) {
        size_t size = MIN(buffer_size(&worker_output), MESSAGE);
        send_message(FRAME_DATA, buffer_bytes(&worker_output), size);
        buffer_consume(&worker_output, size);
    }
}

void worker_flush(void) { send_output(1); }
void worker_flush_if_full(void) { send_output(MESSAGE); }

const uint8_t *worker_receive(size_t *size) {
    static uint8_t message[MESSAGE];
    static size_t start, end;
    while (start == end) {
        ssize_t received = recv(WORKER_SOCKET, message, sizeof message, 0);
        if (received < 0 && errno == EINTR) continue;
        if (received <= 0) worker_fail(SUBJECT_REQUEST, EBADMSG, "");
        start = 0;
        end = (size_t)received;
    }
    *size = MIN(*size, end - start);
    start += *size;
    return message + start - *size;
}

void worker_receive_exactly(void *data, size_t size) {
    for (size_t filled = 0, piece; filled < size; filled += piece) {
        piece = size - filled;
        const uint8_t *bytes = worker_receive(&piece);
        memcpy((uint8_t *)data + filled, bytes, piece);
    }
}

static struct buffer failure;

/* Runs after the operation's own exit handlers, so the server hears of a failure only once it has
 * been tidied up. */
static void send_failure(void) {
    if (buffer_size(&failure) == 0) return;
    if (send(WORKER_SOCKET, buffer_bytes(&failure), buffer_size(&failure), MSG_NOSIGNAL) < 0) _exit(1);
}

_Noreturn void worker_fail(enum subject subject, int error, const char *detail) {
    put_u8(&failure, FRAME_FAIL);
    put_failure(&failure, subject, error, strlen(detail) < MESSAGE / 2 ? detail : "");
    exit(1);
}

_Noreturn void worker_fail_at(const char *path) { worker_fail(SUBJECT_PATH, errno, path); }

void worker_check(const struct reader *request) {
    if (request->bad) worker_fail(SUBJECT_REQUEST, EINVAL, "");
}

static _Noreturn void work(int socket, struct reader *request, file_operation *operation) {
    const int kept[] = {-1, -1, -1, socket};
    if (!keep_only_fds(kept, (int)COUNT(kept)) || atexit(send_failure) != 0) _exit(1);
    const char *user_spec = take_text(request);
    const char *cwd = take_text(request);
    struct user user;
    worker_check(request);
    if (!user_find(user_spec, &user) || !user_become(&user)) worker_fail(SUBJECT_USER, errno, "");
    if (chdir(cwd) < 0) worker_fail(SUBJECT_CWD, errno, "");
    operation(request);
    worker_flush();
    send_message(FRAME_DONE, NULL, 0);
    exit(0);
}

static bool relay_to_worker(struct channel *channel) {
    size_t size = MIN(buffer_size(&channel->inbound), MESSAGE);
    if (size == 0 && channel->inbound_ends) channel->inbound_ends = shutdown(channel->fd, SHUT_WR) < 0;
    if (size == 0) return false;
    if (send(channel->fd, buffer_bytes(&channel->inbound), size, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
        if (errno == EAGAIN) loop_watch(channel->fd, POLLOUT, NULL, NULL);
        return false; /* If the worker has ended, its last message says why. */
    }
    channel_consume(channel, size);
    return true;
}

static bool relay_from_worker(struct channel *channel) {
    static uint8_t message[1 + MESSAGE];
    if (!channel_can_send(channel)) return false;
    ssize_t size = recv(channel->fd, message, sizeof message, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN) {
        loop_watch(channel->fd, POLLIN, NULL, NULL);
        return false;
    }
    if (size < 0 && errno == ECONNRESET) return true; /* This is reported once, ahead of the unread messages. */
    if (size <= 0) channel_fail(channel, SUBJECT_RESOURCES, EINTR);
    else channel_send(channel, (enum frame_type)message[0], message + 1, (size_t)size - 1);
    return true;
}

static bool advance_worker(struct channel *channel) {
    if (buffer_size(&channel->inbound) > 0 && interrupt_write_of_hog(channel)) return false;
    bool sent = relay_to_worker(channel);
    return relay_from_worker(channel) || sent;
}

void open_worker(struct channel *channel, struct reader *request, file_operation *operation) {
    bool takes_room = operation == put_tree || operation == make_path || operation == set_xattr;
    if (refuse_if_paused(channel) || (takes_room && refuse_write_of_hog(channel))) return;
    int ends[2] = {-1, -1};
    pid_t worker = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0 ? -1 : fork();
    if (worker == 0) work(ends[1], request, operation);
    if (worker < 0) channel_fail(channel, SUBJECT_RESOURCES, errno);
    close_fd(&ends[1]);
    channel->fd = ends[0];
    channel->advance = advance_worker;
}
