#include "tunnel.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>

#include "../common/system.h"
#include "loop.h"
#include "pause.h"

enum { ALL_WRITTEN = 1, ALL_READ = 2 }; /* These are bits of the channel's `position`. */

void socket_reset_on_close(int fd, bool reset) {
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){reset, 0}, sizeof(struct linger));
}

/* After a write has failed, what its peer sent before is still worth reading. */
static bool write_some(struct channel *channel) {
    size_t size = buffer_size(&channel->inbound);
    if (size == 0 && channel->inbound_ends && !(channel->position & ALL_WRITTEN)) {
        shutdown(channel->fd, SHUT_WR);
        channel->position |= ALL_WRITTEN;
    }
    if (size == 0) return false;
    ssize_t count = send(channel->fd, buffer_bytes(&channel->inbound), size, MSG_NOSIGNAL);
    if (count < 0 && errno == EAGAIN) {
        loop_watch(channel->fd, POLLOUT, NULL, NULL);
        return false;
    }
    if (count < 0 && channel->position & ALL_READ) {
        channel_fail(channel, SUBJECT_SOCKET, errno);
        return false;
    }
    channel_consume(channel, count < 0 ? size : (size_t)count);
    return true;
}

static bool read_some(struct channel *channel) {
    static uint8_t piece[MAX_PAYLOAD];
    if (channel->closed || channel->position & ALL_READ || !channel_can_send(channel)) return false;
    ssize_t count = recv(channel->fd, piece, sizeof piece, 0);
    if (count < 0 && errno == EAGAIN) {
        loop_watch(channel->fd, POLLIN, NULL, NULL);
        return false;
    }
    if (count < 0) {
        channel_fail(channel, SUBJECT_SOCKET, errno);
        return false;
    }
    if (count == 0) channel->position |= ALL_READ;
    channel_send(channel, FRAME_DATA, piece, (size_t)count);
    return true;
}

static bool advance_tunnel(struct channel *channel) {
    bool written = write_some(channel);
    bool more = read_some(channel) || written;
    if (!channel->closed && channel->position == (ALL_WRITTEN | ALL_READ)) {
        socket_reset_on_close(channel->fd, false);
        channel_send(channel, FRAME_DONE, NULL, 0);
    }
    return more;
}

void tunnel_begin(struct channel *channel, int fd) {
    channel->fd = fd;
    socket_reset_on_close(fd, true);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    channel->advance = advance_tunnel;
}

static bool advance_dial(struct channel *channel) {
    int error = 0;
    if (poll(&(struct pollfd){.fd = channel->fd, .events = POLLOUT}, 1, 0) <= 0) {
        loop_watch(channel->fd, POLLOUT, NULL, NULL);
        return false;
    }
    if (getsockopt(channel->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}) < 0) error = errno;
    if (error) {
        channel_fail(channel, SUBJECT_SOCKET, error);
        return false;
    }
    channel_send(channel, FRAME_DATA, "c", 1);
    tunnel_begin(channel, channel->fd);
    return true;
}

void open_dial(struct channel *channel, struct reader *request) {
    size_t size;
    int type = take_u8(request) ? SOCK_DGRAM : SOCK_STREAM;
    const uint8_t *address = take_bytes(request, &size);
    uint16_t port = htons((uint16_t)take_u32(request));
    struct sockaddr_in four = {.sin_family = AF_INET, .sin_port = port};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_port = port};
    if (request->bad || (size != sizeof four.sin_addr && size != sizeof six.sin6_addr)) {
        channel_fail(channel, SUBJECT_REQUEST, EINVAL);
        return;
    }
    if (refuse_if_paused(channel)) return;
    bool is_four = size == sizeof four.sin_addr;
    memcpy(is_four ? (void *)&four.sin_addr : (void *)&six.sin6_addr, address, size);
    channel->fd = socket(is_four ? AF_INET : AF_INET6, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    channel->advance = advance_dial;
    const struct sockaddr *peer = is_four ? (void *)&four : (void *)&six;
    if (channel->fd < 0 || (connect(channel->fd, peer, is_four ? sizeof four : sizeof six) < 0 && errno != EINPROGRESS))
        channel_fail(channel, SUBJECT_SOCKET, errno);
}
