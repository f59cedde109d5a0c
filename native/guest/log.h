/* A process's output: stdout and stderr in one sequence of bytes, in the order they arrived.
 * Past its capacity a log keeps the first half and the latest half. Appending never fails and never
 * waits for a reader; what cannot be kept shows as a jump in the offsets. */
#ifndef SANDYARD_LOG_H
#define SANDYARD_LOG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum stream { STDOUT, STDERR };

/* Bytes in memory while they are few, then in a file with no name. */
struct spool {
    uint8_t *memory;
    uint64_t size;
    int fd;
};

struct log {
    struct log *older, *newer; /* among the closed logs, which give way when room runs out */
    struct spool bytes;
    struct spool streams; /* one bit for each byte, set for stderr */
    uint64_t capacity;
    uint64_t head_end, tail_start; /* offsets between these two are gone */
    uint64_t counts[2];
};

/* `folder` is a descriptor, or -1 to keep long logs in anonymous memory. */
void logs_setup(int folder);

void log_open(struct log *log, uint64_t capacity);
void log_append(struct log *log, enum stream stream, const uint8_t *data, size_t size);
void log_close(struct log *log);

static inline uint64_t log_total(const struct log *log) { return log->counts[STDOUT] + log->counts[STDERR]; }
static inline bool log_truncated(const struct log *log) { return log->head_end < log->tail_start; }

/* Moves *offset past any gap and reads one stream's bytes from there. Returns 0 at the end. */
size_t log_read(struct log *log, uint64_t *offset, enum stream *stream, uint8_t *data, size_t size);

#endif
