#include "relay.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/system.h"
#include "dns.h"
#include "loop.h"
#include "tunnel.h"

enum { MAX_LOOKUPS = 128, MAX_WAITING = 512, REQUEST_SIZE = 6, ORIGINAL_DESTINATION = 80 };

/* These are 127.0.0.53 and 127.0.0.11. Configs that were written for Compose, such as nginx's, name the second. */
enum { RESOLVER_ADDRESS = 0x7f000035, DOCKERS_RESOLVER_ADDRESS = 0x7f00000b, DNS_PORT = 53 };

static struct channel *server;
static int resolver = -1, dockers_resolver = -1, listener = -1;
static bool listening;
static uint32_t last_id;

/* The oldest look-up is evicted first, and its client asks again. */
static struct lookup {
    uint32_t id;
    int socket;
    struct sockaddr_in peer;
    struct query query;
} lookups[MAX_LOOKUPS];
static uint32_t lookup_count;

static struct waiting {
    uint32_t id;
    int fd;
} waiting[MAX_WAITING];
static size_t waiting_count;

static int bind_socket(int type, uint32_t address, uint16_t port) {
    struct sockaddr_in where = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(address)}};
    int fd = socket(AF_INET, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
                    bind(fd, (struct sockaddr *)&where, sizeof where) < 0))
        close_fd(&fd);
    return fd;
}

/* Points /etc/resolv.conf at the guest. The file may be a mount, which cannot be replaced, or a link or a pipe, which
 * must be. */
static void write_resolv_conf(void) {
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

void relay_setup(bool is_in_stack) {
    if (is_in_stack) dockers_resolver = bind_socket(SOCK_DGRAM, DOCKERS_RESOLVER_ADDRESS, DNS_PORT);
    resolver = bind_socket(SOCK_DGRAM, RESOLVER_ADDRESS, DNS_PORT);
    if (resolver >= 0) write_resolv_conf();
}

static void send_event(enum relay_message kind, uint32_t id, uint32_t address, uint32_t number, const char *name) {
    struct buffer event = {0};
    put_u8(&event, (uint8_t)kind);
    put_u32(&event, id);
    put_u32(&event, address);
    put_u32(&event, number);
    put_text(&event, name);
    channel_send(server, FRAME_DATA, buffer_bytes(&event), buffer_size(&event));
    buffer_free(&event);
}

static bool has_server(void) { return server && !server->closed; }

static void answer(struct lookup *lookup, uint8_t code) {
    size_t size = dns_make_answer(&lookup->query, code);
    sendto(lookup->socket, lookup->query.packet, size, 0, (struct sockaddr *)&lookup->peer, sizeof lookup->peer);
    lookup->id = 0;
}

static void receive_lookup(void *socket) {
    struct lookup new = {.socket = *(int *)socket}, *slot = lookups;
    socklen_t peer_size = sizeof new.peer;
    ssize_t size = recvfrom(new.socket, new.query.packet, DNS_PACKET, 0, (struct sockaddr *)&new.peer, &peer_size);
    new.query.size = (size_t)MAX(size, 0);
    if (!dns_parse_query(&new.query)) return;
    if (dns_is_in_stack(&new.query) || !has_server()) {
        answer(&new, dns_is_in_stack(&new.query) ? DNS_NO_ERROR : DNS_SERVER_FAILURE);
        return;
    }
    while (slot < lookups + MAX_LOOKUPS && slot->id) slot++;
    if (slot == lookups + MAX_LOOKUPS) slot = &lookups[lookup_count++ % MAX_LOOKUPS];
    new.id = ++last_id;
    *slot = new;
    send_event(RELAY_LOOKUP, new.id, 0, new.query.type, new.query.name);
}

static void accept_connection(void *unused) {
    (void)unused;
    struct sockaddr_in destination;
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd < 0) return;
    socket_reset_on_close(fd, true);
    if (!has_server() ||
        getsockopt(fd, SOL_IP, ORIGINAL_DESTINATION, &destination, &(socklen_t){sizeof destination}) < 0) {
        close_fd(&fd);
        return;
    }
    uint32_t address = ntohl(destination.sin_addr.s_addr);
    waiting[waiting_count++] = (struct waiting){++last_id, fd};
    send_event(RELAY_CONNECTION, last_id, address, ntohs(destination.sin_port), dns_name_of(address));
}

/* Removes a waiting connection from the list and returns its socket, or -1 if there is none. */
static int claim(uint32_t id) {
    for (size_t i = 0; i < waiting_count; i++) {
        int fd = waiting[i].fd;
        if (waiting[i].id == id) {
            waiting[i] = waiting[--waiting_count];
            return fd;
        }
    }
    return -1;
}

/* Starts or stops listening, and returns an errno. While the guest does not listen, a connection is refused at once. */
static uint32_t set_listening(bool wanted) {
    if (listening && !wanted) shutdown(listener, SHUT_RDWR);
    if (wanted && listener < 0) listener = bind_socket(SOCK_STREAM, INADDR_LOOPBACK, RELAY_PORT);
    listening = wanted && listener >= 0 && listen(listener, SOMAXCONN) == 0;
    return listening == wanted ? 0 : (uint32_t)errno;
}

static bool advance_relay(struct channel *channel) {
    struct reader requests = {buffer_bytes(&channel->inbound), buffer_size(&channel->inbound), false};
    size_t whole = requests.left - requests.left % REQUEST_SIZE;
    while (requests.left >= REQUEST_SIZE) {
        uint8_t kind = take_u8(&requests);
        uint32_t id = take_u32(&requests);
        uint8_t value = take_u8(&requests);
        if (kind == RELAY_LISTEN) send_event(RELAY_LISTEN, id, 0, set_listening(value), "");
        if (kind == RELAY_CONNECTION) {
            int fd = claim(id);
            close_fd(&fd);
        }
        for (size_t i = 0; kind == RELAY_LOOKUP && id && i < MAX_LOOKUPS; i++) {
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
    channel->persistent = true;
    channel->advance = advance_relay;
    channel->release = release_relay;
}

void open_take(struct channel *channel, struct reader *request) {
    int fd = claim(take_u32(request));
    if (fd < 0) channel_fail(channel, SUBJECT_SOCKET, ECONNRESET);
    else if (take_u8(request)) channel_pass_fd(channel, fd);
    else tunnel_begin(channel, fd);
}

void relay_turn(void) {
    if (server && !channel_can_send(server)) return;
    loop_watch(resolver, POLLIN, receive_lookup, &resolver);
    loop_watch(dockers_resolver, POLLIN, receive_lookup, &dockers_resolver);
    if (listening && waiting_count < MAX_WAITING) loop_watch(listener, POLLIN, accept_connection, NULL);
}
