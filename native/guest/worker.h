/* File operations block and need a user's identity, so each runs in a forked worker. The guest
 * relays between the worker's socket and the channel. These are the calls that a worker has; every
 * one of them ends the worker if the server has gone away. */
#ifndef SANDYARD_WORKER_H
#define SANDYARD_WORKER_H

#include "protocol.h"
#include "wire.h"

enum { WORKER_SOCKET = 3 };

/* An incomplete file's name starts with this, and ends in .tmp. */
#define TEMPORARY_PREFIX ".sandyard-"
#define TEMPORARY_REPLACES 'r' /* This follows the prefix if the file will replace another. */

/* What is put here reaches the server, as one byte stream, with the next flush. */
extern struct buffer worker_output;

void worker_flush(void);
void worker_flush_if_full(void);

/* Returns between 1 and *size bytes from the server, valid until the next call. */
const uint8_t *worker_receive(size_t *size);
void worker_receive_exactly(void *data, size_t size);

/* Ends the worker if the request was malformed. */
void worker_check(const struct reader *request);

_Noreturn void worker_fail(enum subject subject, int error, const char *detail);

/* Fails with errno, about `path`. */
_Noreturn void worker_fail_at(const char *path);

#endif
