#include "channel.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/system.h"
#include "loop.h"

enum { BACKLOG = 256 * 1024 }; /* No channel may add data while this many bytes are unsent. */

struct connection {
    struct connection *next;
    int input, output, helper_pipe;
    int fd_to_pass; /* This descriptor is passed along with the next write. */
    bool broken;
    struct buffer received, unsent;
    struct channel *channels;
    size_t channel_count;
};

static struct connection *connections;
static const char *boot_id;
static channel_opener *open_channel;

void connections_setup(const char *id, channel_opener *opener) {
    boot_id = id;
    open_channel = opener;
}

static void put_header(struct connection *connection, uint32_t channel, enum frame_type type, size_t size) {
    put_u32(&connection->unsent, (uint32_t)size);
    put_u32(&connection->unsent, channel);
    put_u8(&connection->unsent, (uint8_t)type);
}

void connection_add(int input, int output, int helper_pipe) {
    struct connection *connection = allocate(sizeof *connection);
    *connection =
        (struct connection){.next = connections, .input = input, .output = output, .helper_pipe = helper_pipe};
    connection->fd_to_pass = -1;
    connections = connection;
    static const char *const features[] = {PROTOCOL_FEATURES};
    struct buffer hello = {0};
    put_u32(&hello, PROTOCOL_VERSION);
    put_text(&hello, boot_id);
    put_u32(&hello, COUNT(features));
    for (size_t i = 0; i < COUNT(features); i++) put_text(&hello, features[i]);
    put_header(connection, 0, FRAME_HELLO, buffer_size(&hello));
    put_raw(&connection->unsent, buffer_bytes(&hello), buffer_size(&hello));
    buffer_free(&hello);
}

size_t connections_count(void) {
    size_t count = 0;
    for (struct connection *connection = connections; connection; connection = connection->next) count++;
    return count;
}

bool channel_can_send(const struct channel *channel) {
    return channel->credit >= MAX_PAYLOAD + FRAME_COST && buffer_size(&channel->connection->unsent) < BACKLOG;
}

void channel_send(struct channel *channel, enum frame_type type, const void *payload, size_t size) {
    put_header(channel->connection, channel->id, type, size);
    put_raw(&channel->connection->unsent, payload, size);
    channel->credit -= (int64_t)size + FRAME_COST;
    if (type != FRAME_DATA) channel->closed = true;
}

void put_failure(struct buffer *payload, enum subject subject, int error, const char *detail) {
    put_u8(payload, (uint8_t)subject);
    put_u8(payload, files_changed); /* Only a worker sets this, never the guest itself. */
    put_u32(payload, (uint32_t)error);
    put_text(payload, detail);
}

void channel_fail(struct channel *channel, enum subject subject, int error) {
    struct buffer payload = {0};
    put_failure(&payload, subject, error, "");
    channel_send(channel, FRAME_FAIL, buffer_bytes(&payload), buffer_size(&payload));
    buffer_free(&payload);
}

void channel_pass_fd(struct channel *channel, int fd) {
    close_fd(&channel->connection->fd_to_pass);
    channel->connection->fd_to_pass = fd;
    channel_send(channel, FRAME_DONE, NULL, 0);
}

void channel_consume(struct channel *channel, size_t size) {
    buffer_consume(&channel->inbound, size);
    put_header(channel->connection, channel->id, FRAME_CREDIT, 4);
    put_u32(&channel->connection->unsent, (uint32_t)size);
}

static struct channel *find_channel(struct connection *connection, uint32_t id) {
    struct channel *channel = connection->channels;
    while (channel && (channel->id != id || channel->closed)) channel = channel->next;
    return channel;
}

static void add_channel(struct connection *connection, uint32_t id, struct reader *request) {
    struct channel *channel = allocate(sizeof *channel);
    struct channel **last = &connection->channels;
    *channel = (struct channel){.connection = connection, .id = id, .credit = WINDOW, .fd = -1};
    while (*last) last = &(*last)->next;
    *last = channel;
    if (++connection->channel_count > MAX_CHANNELS) channel_fail(channel, SUBJECT_RESOURCES, EMFILE);
    else open_channel(channel, request);
}

/* Returns false if the server broke the protocol. A frame for a closed channel is merely late, and is ignored. */
static bool handle_frame(struct connection *connection, uint32_t id, uint8_t type, struct reader *payload) {
    struct channel *channel = find_channel(connection, id);
    switch (type) {
    case FRAME_OPEN:
        if (!channel) add_channel(connection, id, payload);
        return !channel;
    case FRAME_DATA:
        if (channel && buffer_size(&channel->inbound) + payload->left > WINDOW) return false;
        if (channel) put_raw(&channel->inbound, payload->next, payload->left);
        return true;
    case FRAME_CREDIT:
        if (channel) channel->credit += take_u32(payload);
        return !payload->bad && (!channel || channel->credit <= WINDOW);
    case FRAME_END:
        if (channel) channel->inbound_ends = true;
        return true;
    case FRAME_CANCEL:
        if (channel) channel->closed = true;
        return true;
    default: return false;
    }
}

static void receive(void *context) {
    struct connection *connection = context;
    struct buffer *received = &connection->received;
    ssize_t count = read(connection->input, buffer_reserve(received, 2 * MAX_PAYLOAD), 2 * MAX_PAYLOAD);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (count <= 0) connection->broken = true;
    else received->end += (size_t)count;

    while (!connection->broken && buffer_size(received) >= FRAME_HEADER) {
        struct reader frame = {buffer_bytes(received), buffer_size(received), false};
        size_t size = take_u32(&frame);
        uint32_t id = take_u32(&frame);
        uint8_t type = take_u8(&frame);
        if (size > (type == FRAME_OPEN ? MAX_OPEN_PAYLOAD : MAX_PAYLOAD)) connection->broken = true;
        if (connection->broken || frame.left < size) return;
        frame.left = size;
        connection->broken = !handle_frame(connection, id, type, &frame);
        buffer_consume(received, FRAME_HEADER + size);
    }
}

static ssize_t send_unsent(struct connection *connection) {
    struct iovec body = {buffer_bytes(&connection->unsent), buffer_size(&connection->unsent)};
    if (connection->fd_to_pass < 0) return write(connection->output, body.iov_base, body.iov_len);
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {
        .msg_iov = &body, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &connection->fd_to_pass, sizeof(int));
    ssize_t count = sendmsg(connection->output, &message, 0);
    if (count > 0) close_fd(&connection->fd_to_pass);
    return count;
}

static void flush(struct connection *connection) {
    struct buffer *unsent = &connection->unsent;
    if (connection->broken || buffer_size(unsent) == 0) return;
    bool was_backed_up = buffer_size(unsent) >= BACKLOG;
    ssize_t count = send_unsent(connection);
    if (count >= 0) buffer_consume(unsent, (size_t)count);
    else if (errno != EAGAIN && errno != EINTR) connection->broken = true;
    if (connection->broken || (was_backed_up && buffer_size(unsent) < BACKLOG)) loop_wake_within(0);
    if (buffer_size(unsent) > 0) loop_watch(connection->output, POLLOUT, NULL, NULL);
}

static void advance_channels(struct connection *connection) {
    struct channel **link = &connection->channels;
    while (*link) {
        struct channel *channel = *link;
        if (!channel->closed && !connection->broken && channel->advance(channel)) loop_wake_within(0);
        if (!channel->closed && !connection->broken) {
            link = &channel->next;
            continue;
        }
        *link = channel->next;
        connection->channel_count--;
        if (channel->release) channel->release(channel);
        close_fd(&channel->fd);
        buffer_free(&channel->inbound);
        buffer_free(&channel->answer);
        free(channel);
    }
    /* A full backlog starves the channels at the end of the list, so the list is rotated. */
    struct channel *first = connection->channels;
    if (first && first->next && buffer_size(&connection->unsent) >= BACKLOG) {
        connection->channels = first->next;
        first->next = NULL;
        *link = first;
    }
}

static void shrink(struct buffer *buffer) {
    if (buffer_size(buffer) == 0 && buffer->capacity > 2 * MAX_PAYLOAD) buffer_free(buffer);
}

void connections_turn(void) {
    struct connection **link = &connections;
    while (*link) {
        struct connection *connection = *link;
        advance_channels(connection);
        if (connection->broken) {
            *link = connection->next;
            if (connection->output != connection->input) close_fd(&connection->output);
            close_fd(&connection->input);
            close_fd(&connection->helper_pipe);
            close_fd(&connection->fd_to_pass);
            buffer_free(&connection->received);
            buffer_free(&connection->unsent);
            free(connection);
            continue;
        }
        flush(connection);
        /* An idle sandbox keeps no large buffers. */
        struct channel *first = connection->channels;
        if (!first || (first->persistent && !first->next)) {
            shrink(&connection->received);
            shrink(&connection->unsent);
        }
        /* The guest stops reading from a server that does not read, which bounds `unsent`. */
        if (buffer_size(&connection->unsent) < 4 * BACKLOG) loop_watch(connection->input, POLLIN, receive, connection);
        link = &connection->next;
    }
}
