#include "port.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "../common/system.h"
#include "machine.h"

enum { RECORD_LAST = 0xff, DEVICE_TIMEOUT_MS = 30000 };

/* The kernel may notice a new server only after its first bytes, so one check does not prove that there is none. */
enum { NO_SERVER_TIMEOUT_MS = 1000 };

/* Watches edge-triggered, since a port with no server is always ready. */
static bool watch(int events, int fd) {
    return epoll_ctl(events, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN | EPOLLOUT | EPOLLET}) == 0;
}

static int open_device(int number) {
    int fd = -1, device, found;
    DIR *devices = opendir("/dev");
    for (struct dirent *entry; fd < 0 && devices && (entry = readdir(devices));)
        if (sscanf(entry->d_name, "vport%dp%d", &device, &found) == 2 && found == number)
            fd = openat(dirfd(devices), entry->d_name, O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (devices) closedir(devices);
    return fd;
}

bool port_open(struct port *port, int number, int events) {
    port->connection = -1;
    for (int64_t began = clock_ms(CLOCK_MONOTONIC); (port->device = open_device(number)) < 0; usleep(2000))
        if (clock_ms(CLOCK_MONOTONIC) - began > DEVICE_TIMEOUT_MS) return fail_with(ENODEV);
    return watch(events, port->device);
}

/* Completes a record whose payload is in the buffer already. */
static void add_record(struct port *port, enum record_kind kind, size_t size) {
    uint8_t *record = port->unsent + port->unsent_size;
    record[0] = (uint8_t)kind;
    record[1] = (uint8_t)size;
    record[2] = (uint8_t)(size >> 8);
    record[RECORD_HEADER + size] = RECORD_LAST;
    port->unsent_size += RECORD_HEADER + size + 1;
}

static int connect_to(const uint8_t *name, size_t size) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (size == 0 || size >= sizeof address.sun_path) return -1;
    memcpy(address.sun_path, name, size);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) < 0) close_fd(&fd);
    return fd;
}

static void begin(struct port *port, uint8_t kind, const uint8_t *payload, size_t size, int events) {
    close_fd(&port->connection);
    if (size < NONCE_SIZE) return;
    if (kind == RECORD_START) port->connection = start_sandbox(payload + NONCE_SIZE, size - NONCE_SIZE);
    else port->connection = connect_to(payload + NONCE_SIZE, size - NONCE_SIZE);
    if (port->connection >= 0 && !watch(events, port->connection)) close_fd(&port->connection);
    memcpy(port->unsent, payload, NONCE_SIZE);
    port->sent = 0;
    port->unsent_size = NONCE_SIZE;
    if (port->connection < 0) add_record(port, RECORD_END, 0);
}

/* Returns false if the rest has to wait. What a closed connection cannot take is dropped. */
static bool deliver(struct port *port, const uint8_t *payload, size_t size) {
    while (port->connection >= 0 && port->delivered < size) {
        ssize_t count = send(port->connection, payload + port->delivered, size - port->delivered, MSG_NOSIGNAL);
        if (count < 0 && errno == EAGAIN) return false;
        if (count < 0) break;
        port->delivered += (size_t)count;
    }
    port->delivered = 0;
    return true;
}

static bool use_records(struct port *port, int events) {
    size_t used = 0;
    for (;;) {
        while (used < port->received_size && port->received[used] == 0) used++;
        const uint8_t *record = port->received + used, *payload = record + RECORD_HEADER;
        if (port->received_size - used < RECORD_HEADER) break;
        size_t size = MIN((size_t)(record[1] | record[2] << 8), MAX_RECORD_PAYLOAD);
        if (port->received_size - used <= RECORD_HEADER + size) break;
        if (payload[size] != RECORD_LAST) close_fd(&port->connection);
        else if (*record == RECORD_CONNECT || *record == RECORD_START) begin(port, *record, payload, size, events);
        else if (*record == RECORD_END) shutdown(port->connection, SHUT_WR);
        else if (!deliver(port, payload, size)) break;
        used += RECORD_HEADER + size + 1;
    }
    port->received_size -= used;
    if (used > 0) memmove(port->received, port->received + used, port->received_size);
    return used > 0;
}

static bool receive(struct port *port) {
    size_t room = sizeof port->received - port->received_size;
    ssize_t count = room ? read(port->device, port->received + port->received_size, room) : -1;
    if (count > 0) port->received_size += (size_t)count;
    if (count != 0 || port->connection < 0) port->no_server_since = 0;
    else if (!port->no_server_since) port->no_server_since = clock_ms(CLOCK_MONOTONIC);
    else if (clock_ms(CLOCK_MONOTONIC) - port->no_server_since >= NO_SERVER_TIMEOUT_MS) close_fd(&port->connection);
    return count > 0;
}

static bool forward(struct port *port) {
    if (port->sent == port->unsent_size) {
        port->sent = port->unsent_size = 0;
        if (port->connection < 0) return false;
        ssize_t size = read(port->connection, port->unsent + RECORD_HEADER, MAX_RECORD_PAYLOAD);
        if (size < 0 && errno == EAGAIN) return false;
        if (size <= 0) close_fd(&port->connection);
        add_record(port, size > 0 ? RECORD_DATA : RECORD_END, (size_t)MAX(size, 0));
    }
    ssize_t count = write(port->device, port->unsent + port->sent, port->unsent_size - port->sent);
    if (count > 0) port->sent += (size_t)count;
    return count > 0;
}

bool port_turn(struct port *port, int events) {
    bool moved = receive(port);
    moved |= use_records(port, events);
    return forward(port) || moved;
}
