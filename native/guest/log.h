/* A log holds a process's stdout and stderr as one sequence of bytes, in the order in which they arrived.
 *
 * Past its capacity a log keeps the first half and the latest half, and what it has dropped shows as a jump in the
 * offsets. It drops nothing that an attached reader has yet to read. Output that finds no room for that reason waits
 * in a backlog, where it can be read too, and the caller appends no more until that is empty. */
#ifndef SANDYARD_LOG_H
#define SANDYARD_LOG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum stream { STDOUT, STDERR };

/* A spool keeps its bytes in memory while they are few, and then in an unlinked file. */
struct spool {
    uint8_t *memory;
    uint64_t size;
    int fd;
};

/* The log waits for this reader as long as its `position` is below `until`. */
struct log_reader {
    struct log_reader *next;
    uint64_t position, until;
};

struct log {
    struct log *older, *newer; /* These link the closed logs, which are dropped when space runs out. */
    struct spool bytes;
    struct spool streams; /* This has one bit for each byte, which is set for stderr. */
    uint64_t capacity;
    uint64_t head_end, tail_start; /* The offsets between these two have been dropped. */
    uint64_t spooled;              /* The backlog begins at this offset. */
    uint64_t counts[2];
    struct piece *backlog;
    struct log_reader *readers;
    struct log_reader expected; /* This reader has not come yet, or may come back. */
    int64_t expected_until;
};

/* Sets the folder for long logs. It is a descriptor, or -1 to keep them in anonymous memory. */
void logs_setup(int folder);

/* Lets the logs take only this much more of the disk than they held at the first such call. Past that, closed logs are
 * dropped, and then an open one keeps less. */
void logs_limit_growth(uint64_t bytes, uint64_t inodes);
void logs_lift_limit(void);

void log_open(struct log *log, uint64_t capacity);
void log_append(struct log *log, enum stream stream, const uint8_t *data, size_t size);

/* Moves what now has room out of the backlog. Returns whether the backlog is empty. */
bool log_flush(struct log *log);

/* Returns whether the backlog waits only for a reader that is not attached. */
bool log_awaits_absent_reader(const struct log *log);

void log_close(struct log *log);

void log_attach(struct log *log, struct log_reader *reader);

/* Detaches a reader. If it `may_return`, the log keeps its position for a few seconds. */
void log_detach(struct log *log, struct log_reader *reader, bool may_return);

/* Keeps such a position for longer, since no reader can return before another server has started. */
void log_note_server_gone(struct log *log);

static inline uint64_t log_total(const struct log *log) { return log->counts[STDOUT] + log->counts[STDERR]; }
static inline bool log_truncated(const struct log *log) { return log_total(log) > log->capacity; }

/* Moves *offset past any gap and reads one stream's bytes from there, up to `end`. Returns 0 if there are none. */
size_t log_read(struct log *log, uint64_t *offset, uint64_t end, enum stream *stream, uint8_t *data, size_t size);

#endif
