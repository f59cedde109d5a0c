/* A serial port, which carries one connection at a time. sandyard/backends/microvm/line.py is the other end.
 *
 * A port has no beginning and no end, and a server may die in the middle of a write. So bytes travel in records: u8
 * kind, u16 size, the payload, and a last byte that is not zero. A server starts with enough zeros to fill any record,
 * which spoils one that was cut short. Then it asks for a connection, and skips all that comes before its own nonce. */
#ifndef SANDYARD_PORT_H
#define SANDYARD_PORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { RECORD_HEADER = 3, MOST_PAYLOAD = 16 * 1024, MOST_RECORD = RECORD_HEADER + MOST_PAYLOAD + 1, NONCE_SIZE = 16 };

enum record_kind {
    RECORD_CONNECT = 'c', /* a nonce, and the name of a socket */
    RECORD_START = 's',   /* a nonce, and what `start_sandbox` takes; the connection is to the launcher */
    RECORD_DATA = 'd',
    RECORD_END = 'e', /* no more data follows in this direction */
};

struct port {
    int device, connection;
    int64_t alone_since; /* when it was found to have no server, or 0 */
    size_t received_size, delivered, unsent_size, sent;
    uint8_t received[2 * MOST_RECORD], unsent[MOST_RECORD];
};

/* Waits for the device to appear. `events` is an epoll, which then wakes for all that the port waits on. */
bool port_open(struct port *port, int number, int events);

/* Moves what it can without waiting, and returns whether that was anything. */
bool port_turn(struct port *port, int events);

#endif
