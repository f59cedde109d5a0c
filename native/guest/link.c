#include "link.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <sys/socket.h>

#include "../common/system.h"
#include "loop.h"

/* The kernel hands over up to 64 KiB of a TCP stream as one frame, with a header that says how to divide it. */
enum { SIZE_FIELD = 4, MAX_FRAME = 66 * 1024, SOCKET_BUFFER = 4 << 20 };

/* As on a wire, a frame that the interface has no room for is lost. */
static bool transmit_one(struct channel *channel) {
    struct reader frames = {buffer_bytes(&channel->inbound), buffer_size(&channel->inbound), false};
    uint32_t size = take_u32(&frames);
    if (size > MAX_FRAME) channel_fail(channel, SUBJECT_REQUEST, EMSGSIZE);
    if (channel->closed || frames.bad || frames.left < size) return false;
    send(channel->fd, frames.next, size, 0);
    channel_consume(channel, SIZE_FIELD + size);
    return true;
}

/* Sends the server all the frames that are waiting, as far as one payload holds them. */
static bool receive_some(struct channel *channel) {
    static uint8_t payload[MAX_PAYLOAD];
    size_t used = 0;
    if (channel->closed || !channel_can_send(channel)) return false;
    while (used + SIZE_FIELD + MAX_FRAME <= sizeof payload) {
        struct sockaddr_ll from;
        ssize_t size = recvfrom(channel->fd, payload + used + SIZE_FIELD, MAX_FRAME, MSG_TRUNC,
                                (struct sockaddr *)&from, &(socklen_t){sizeof from});
        if (size < 0) break;
        if (size > MAX_FRAME || from.sll_pkttype == PACKET_OUTGOING) continue;
        put_u32(&(struct buffer){.data = payload + used, .capacity = SIZE_FIELD}, (uint32_t)size);
        used += SIZE_FIELD + (size_t)size;
    }
    if (used > 0) channel_send(channel, FRAME_DATA, payload, used);
    else loop_watch(channel->fd, POLLIN, NULL, NULL);
    return used > 0;
}

static bool advance_link(struct channel *channel) {
    bool has_sent = transmit_one(channel);
    return receive_some(channel) || has_sent;
}

void open_link(struct channel *channel, struct reader *request) {
    uint32_t index = take_u32(request);
    struct sockaddr_ll where = {.sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_ALL), .sll_ifindex = (int)index};
    if (request->bad || !index) { /* The number 0 stands for every interface. */
        channel_fail(channel, SUBJECT_REQUEST, EINVAL);
        return;
    }
    channel->fd = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (channel->fd < 0 || setsockopt(channel->fd, SOL_PACKET, PACKET_VNET_HDR, &(int){1}, sizeof(int)) < 0 ||
        setsockopt(channel->fd, SOL_SOCKET, SO_RCVBUF, &(int){SOCKET_BUFFER}, sizeof(int)) < 0 ||
        bind(channel->fd, (struct sockaddr *)&where, sizeof where) < 0) {
        channel_fail(channel, SUBJECT_SOCKET, errno);
        return;
    }
    channel_send(channel, FRAME_DATA, NULL, 0);
    channel->advance = advance_link;
}
