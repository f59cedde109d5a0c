#include "relay.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/system.h"
#include "loop.h"
#include "names.h"
#include "tunnel.h"

enum { MOST_LOOKUPS = 128, MOST_WAITING = 512, ORDER_SIZE = 6, ORIGINAL_DESTINATION = 80 };

static struct channel *server;
static int resolver = -1, listener = -1;
static bool listening;
static uint32_t last_id;

/* The oldest gives way, and its client asks again. */
static struct lookup {
    uint32_t id;
    struct sockaddr_in peer;
    struct question question;
} lookups[MOST_LOOKUPS];
static uint32_t lookup_count;

static struct waiting {
    uint32_t id;
    int fd;
} waiting[MOST_WAITING];
static size_t waiting_count;

static int bound(int type, uint32_t address, uint16_t port) {
    struct sockaddr_in where = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(address)}};
    int fd = socket(AF_INET, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
                    bind(fd, (struct sockaddr *)&where, sizeof where) < 0))
        close_fd(&fd);
    return fd;
}

/* The file may be a mount, which cannot be replaced, or a link or a pipe, which must be. */
static void name_ourselves(void) {
    static const char path[] = "/etc/resolv.conf", wanted[] = "nameserver 127.0.0.53\n";
    char found[sizeof wanted] = "";
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
    bool same = fd >= 0 && read(fd, found, sizeof found) == sizeof wanted - 1 && !strcmp(found, wanted);
    close_fd(&fd);
    if (same || !make_parents(path)) return;
    unlink(path);
    fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_CLOEXEC, 0644);
    if (fd >= 0) write_all(fd, wanted, sizeof wanted - 1);
    close_fd(&fd);
}

void relay_setup(void) {
    if ((resolver = bound(SOCK_DGRAM, INADDR_LOOPBACK + 52, 53)) >= 0) name_ourselves();
}

static void tell(enum note kind, uint32_t id, uint32_t address, uint32_t number, const char *name) {
    struct buffer note = {0};
    put_u8(&note, (uint8_t)kind);
    put_u32(&note, id);
    put_u32(&note, address);
    put_u32(&note, number);
    put_text(&note, name);
    channel_send(server, FRAME_DATA, buffer_bytes(&note), buffer_size(&note));
    buffer_free(&note);
}

static bool has_server(void) { return server && !server->closed; }

static void answer(struct lookup *lookup, uint8_t code) {
    size_t size = question_answer(&lookup->question, code);
    sendto(resolver, lookup->question.packet, size, 0, (struct sockaddr *)&lookup->peer, sizeof lookup->peer);
    lookup->id = 0;
}

static void take_lookup(void *unused) {
    (void)unused;
    struct lookup new = {0}, *place = lookups;
    socklen_t peer_size = sizeof new.peer;
    ssize_t size = recvfrom(resolver, new.question.packet, DNS_PACKET, 0, (struct sockaddr *)&new.peer, &peer_size);
    new.question.size = (size_t)GREATER(size, 0);
    if (!question_read(&new.question)) return;
    if (!has_server()) {
        answer(&new, DNS_SERVER_FAILURE);
        return;
    }
    while (place < lookups + MOST_LOOKUPS && place->id) place++;
    if (place == lookups + MOST_LOOKUPS) place = &lookups[lookup_count++ % MOST_LOOKUPS];
    new.id = ++last_id;
    *place = new;
    tell(NOTE_LOOKUP, new.id, 0, new.question.type, new.question.name);
}

static void take_connection(void *unused) {
    (void)unused;
    struct sockaddr_in meant;
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) return;
    socket_set_abrupt(fd, true);
    if (!has_server() || getsockopt(fd, SOL_IP, ORIGINAL_DESTINATION, &meant, &(socklen_t){sizeof meant}) < 0) {
        close_fd(&fd);
        return;
    }
    uint32_t address = ntohl(meant.sin_addr.s_addr);
    waiting[waiting_count++] = (struct waiting){++last_id, fd};
    tell(NOTE_CONNECTION, last_id, address, ntohs(meant.sin_port), name_behind(address));
}

/* -1 if there is none. */
static int claim(uint32_t id) {
    for (size_t i = 0; i < waiting_count; i++) {
        int fd = waiting[i].fd;
        if (waiting[i].id == id) return waiting[i] = waiting[--waiting_count], fd;
    }
    return -1;
}

/* Returns an errno. While it does not listen, a connection is refused at once. */
static uint32_t set_listening(bool wanted) {
    if (listening && !wanted) shutdown(listener, SHUT_RDWR);
    if (wanted && listener < 0) listener = bound(SOCK_STREAM, INADDR_LOOPBACK, RELAY_PORT);
    listening = wanted && listener >= 0 && listen(listener, SOMAXCONN) == 0;
    return listening == wanted ? 0 : (uint32_t)errno;
}

static bool advance_relay(struct channel *channel) {
    struct reader orders = {buffer_bytes(&channel->inbound), buffer_size(&channel->inbound), false};
    size_t whole = orders.left - orders.left % ORDER_SIZE;
    while (orders.left >= ORDER_SIZE) {
        uint8_t kind = take_u8(&orders);
        uint32_t id = take_u32(&orders);
        uint8_t value = take_u8(&orders);
        if (kind == NOTE_LISTEN) tell(NOTE_LISTEN, id, 0, set_listening(value), "");
        if (kind == NOTE_CONNECTION) close_fd(&(int){claim(id)});
        for (size_t i = 0; kind == NOTE_LOOKUP && id && i < MOST_LOOKUPS; i++) {
            if (lookups[i].id != id) continue;
            answer(&lookups[i], value);
            break;
        }
    }
    if (whole) channel_consume(channel, whole);
    return false;
}

static void release_relay(struct channel *channel) {
    if (server != channel) return;
    server = NULL;
    set_listening(false);
    while (waiting_count > 0) close_fd(&waiting[--waiting_count].fd);
}

void open_relay(struct channel *channel, struct reader *request) {
    (void)request;
    if (has_server()) channel_send(server, FRAME_DONE, NULL, 0);
    if (server) release_relay(server);
    server = channel;
    channel->standing = true;
    channel->advance = advance_relay;
    channel->release = release_relay;
}

void open_take(struct channel *channel, struct reader *request) {
    int fd = claim(take_u32(request));
    if (fd < 0) channel_fail(channel, ABOUT_SOCKET, ECONNRESET);
    else if (take_u8(request)) channel_hand_over(channel, fd);
    else tunnel_begin(channel, fd);
}

void relay_turn(void) {
    if (server && !channel_can_send(server)) return;
    loop_watch(resolver, POLLIN, take_lookup, NULL);
    if (listening && waiting_count < MOST_WAITING) loop_watch(listener, POLLIN, take_connection, NULL);
}
