/* A serial port carries one connection at a time. The microvm driver is the other end.
 *
 * A port has no beginning and no end, and a server may die in the middle of a write. So bytes travel in records: u8
 * kind, u16 size, the payload, and a last byte that is not zero. A server starts with enough zeros to fill any record,
 * which spoils one that was cut short. Then it asks for a connection, and skips all that comes before its own nonce. */
#ifndef SANDYARD_PORT_H
#define SANDYARD_PORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    RECORD_HEADER = 3,
    MAX_RECORD_PAYLOAD = 16 * 1024,
    MAX_RECORD = RECORD_HEADER + MAX_RECORD_PAYLOAD + 1,
    NONCE_SIZE = 16
};

enum record_kind {
    RECORD_CONNECT = 'c', /* It holds a nonce and the name of a socket. */
    RECORD_START = 's',   /* It holds a nonce and what `start_sandbox` takes, and connects to the launcher. */
    RECORD_DATA = 'd',
    RECORD_END = 'e', /* No more data follows in this direction. */
};

struct port {
    int device, connection;
    int64_t no_server_since; /* It has had no server since then, unless this is 0. */
    size_t received_size, delivered, unsent_size, sent;
    uint8_t received[2 * MAX_RECORD], unsent[MAX_RECORD];
};

/* Waits for the device to appear, and adds it to the epoll instance `events`. */
bool port_open(struct port *port, int number, int events);

/* Moves what it can without waiting, and returns whether that was anything. */
bool port_turn(struct port *port, int events);

#endif
