#include "log.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../common/system.h"
#include "loop.h"
#include "protocol.h"

enum { MAX_IN_MEMORY = 4096, MIN_CAPACITY = 2048 };

/* A full log waits this long for a reader that has not come yet or has left, and longer if the server is gone. */
enum { READER_GRACE_MS = 5000, SERVER_GRACE_MS = 30000 };

struct piece {
    struct piece *next;
    enum stream stream;
    size_t start, end;
    uint8_t data[];
};

/* These limits are for the whole sandbox. Closed logs are dropped, oldest first, to stay below them. */
enum { MEMORY_BUDGET = 8 << 20, FILE_BUDGET = (1 << 30) + (1 << 27), MAX_FILES = 512 };

static int folder = -1;
static uint64_t memory_used, file_used;
static unsigned files;
static struct log *oldest, *newest;

static bool limited; /* This is set while the disk is nearly full. */
static uint64_t file_used_before, file_budget = FILE_BUDGET;
static unsigned files_before, max_files = MAX_FILES;

void logs_setup(int fd) { folder = fd; }

void logs_limit_growth(uint64_t bytes, uint64_t inodes) {
    if (!limited) {
        file_used_before = file_used;
        files_before = files;
    }
    limited = true;
    file_budget = MIN(file_used_before + MIN(bytes, FILE_BUDGET), FILE_BUDGET);
    max_files = (unsigned)MIN(files_before + MIN(inodes, MAX_FILES), MAX_FILES);
}

void logs_lift_limit(void) {
    limited = false;
    file_budget = FILE_BUDGET;
    max_files = MAX_FILES;
}

static void spool_free(struct spool *spool) {
    if (spool->fd >= 0) {
        file_used -= spool->size;
        files--;
    } else {
        memory_used -= spool->size;
    }
    close_fd(&spool->fd);
    free(spool->memory);
    *spool = (struct spool){.fd = -1};
}

static void drop_contents(struct log *log) {
    spool_free(&log->bytes);
    spool_free(&log->streams);
    log->capacity = log->head_end = 0;
    log->tail_start = log->spooled;
}

static bool drop_oldest(bool in_file) {
    struct log *log = oldest;
    while (log && (log->readers || (log->bytes.fd >= 0) != in_file)) log = log->newer;
    if (!log) return false;
    if (log->older) log->older->newer = log->newer;
    else oldest = log->newer;
    if (log->newer) log->newer->older = log->older;
    else newest = log->older;
    drop_contents(log);
    return true;
}

static bool write_at(int fd, const uint8_t *data, size_t size, uint64_t position) {
    return size == 0 || pwrite(fd, data, size, (off_t)position) == (ssize_t)size;
}

static int open_unlinked_file(void) {
    static const char name[] = ".sandyard-log.tmp";
    int fd = openat(folder, ".", O_RDWR | O_TMPFILE | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0) return fd;
    /* An overlay has no O_TMPFILE before Linux 6.10. */
    fd = openat(folder, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (unlinkat(folder, name, 0) < 0) close_fd(&fd);
    return fd;
}

static bool move_to_file(struct spool *spool) {
    while (files >= max_files && drop_oldest(true)) {}
    int fd = folder < 0 ? memfd_create("log", MFD_CLOEXEC) : open_unlinked_file();
    if (fd < 0 || !write_at(fd, spool->memory, spool->size, 0)) {
        close_fd(&fd);
        return false;
    }
    uint64_t size = spool->size;
    spool_free(spool);
    *spool = (struct spool){.size = size, .fd = fd};
    file_used += size;
    files++;
    return true;
}

static bool spool_write(struct spool *spool, uint64_t position, const uint8_t *data, size_t size) {
    uint64_t end = MAX(position + size, spool->size);
    uint64_t growth = end - spool->size;
    if (spool->fd < 0 && end > MAX_IN_MEMORY && !move_to_file(spool)) return false;
    if (spool->fd >= 0) {
        while (growth > 0 && file_used + growth > file_budget)
            if (!drop_oldest(true)) return false;
        if (!write_at(spool->fd, data, size, position)) return false;
        file_used += growth;
    } else {
        while (memory_used + growth > MEMORY_BUDGET && drop_oldest(false)) {}
        spool->memory = reallocate(spool->memory, end);
        memset(spool->memory + spool->size, 0, growth);
        memcpy(spool->memory + position, data, size);
        memory_used += growth;
    }
    spool->size = end;
    return true;
}

/* What lies past the end reads as zeroes. */
static bool spool_read(const struct spool *spool, uint64_t position, uint8_t *data, size_t size) {
    size_t held = position < spool->size ? (size_t)MIN(size, spool->size - position) : 0;
    memset(data + held, 0, size - held);
    if (held == 0) return true;
    if (spool->fd >= 0) return pread(spool->fd, data, held, (off_t)position) == (ssize_t)held;
    memcpy(data, spool->memory + position, held);
    return true;
}

/* This holds the stream bits of one piece, which may start and end in the middle of a byte. */
static uint8_t bits[MAX_PAYLOAD / 8 + 2];

static size_t bytes_of_bits(uint64_t position, size_t size) {
    return (size_t)((position + size + 7) / 8 - position / 8);
}

static bool mark_stream(struct log *log, uint64_t position, size_t size, enum stream stream) {
    if (stream == STDOUT && position / 8 >= log->streams.size) return true;
    size_t length = bytes_of_bits(position, size);
    size_t bit = position % 8;
    size_t end = bit + size;
    if (!spool_read(&log->streams, position / 8, bits, length)) return false;
    while (bit < end) {
        bool whole = bit % 8 == 0 && end - bit >= 8;
        uint8_t mask = whole ? 0xff : (uint8_t)(1 << bit % 8);
        bits[bit / 8] = (uint8_t)(stream == STDERR ? bits[bit / 8] | mask : bits[bit / 8] & ~mask);
        bit += whole ? 8 : 1;
    }
    return spool_write(&log->streams, position / 8, bits, length);
}

/* The first half of the spool is written once. The second half is a ring. */
static uint64_t position_of(const struct log *log, uint64_t offset) {
    uint64_t head = log->capacity / 2;
    return offset < log->capacity ? offset : head + (offset - head) % (log->capacity - head);
}

void log_open(struct log *log, uint64_t capacity) {
    *log = (struct log){.bytes.fd = -1, .streams.fd = -1, .capacity = capacity, .expected.until = UINT64_MAX};
    log->expected_until = clock_ms(CLOCK_MONOTONIC) + READER_GRACE_MS;
}

void log_attach(struct log *log, struct log_reader *reader) {
    reader->next = log->readers;
    log->readers = reader;
    if (reader->position < reader->until && reader->position <= log->expected.position) log->expected.until = 0;
    loop_wake_within(0);
}

void log_detach(struct log *log, struct log_reader *reader, bool may_return) {
    struct log_reader **link = &log->readers;
    while (*link != reader) link = &(*link)->next;
    *link = reader->next;
    if (may_return && reader->position < reader->until) {
        log->expected = (struct log_reader){.position = reader->position, .until = reader->until};
        log->expected_until = clock_ms(CLOCK_MONOTONIC) + READER_GRACE_MS;
    }
    if (log->backlog) loop_wake_within(0);
}

void log_note_server_gone(struct log *log) {
    int64_t now = clock_ms(CLOCK_MONOTONIC);
    if (now < log->expected_until) log->expected_until = now + SERVER_GRACE_MS;
}

/* Returns the lowest position among the readers that the log waits for, or UINT64_MAX if there is none. */
static uint64_t slowest_of(const struct log_reader *reader) {
    uint64_t slowest = UINT64_MAX;
    for (; reader; reader = reader->next)
        if (reader->position < reader->until) slowest = MIN(slowest, reader->position);
    return slowest;
}

static uint64_t slowest_reader(const struct log *log) {
    bool expects = log->expected.until > 0 && clock_ms(CLOCK_MONOTONIC) < log->expected_until;
    uint64_t attached = slowest_of(log->readers);
    uint64_t expected = expects ? slowest_of(&log->expected) : UINT64_MAX;
    return MIN(attached, expected);
}

/* Returns how much the spool can take before it overwrites what a reader at `position` needs. Most of the ring stays
 * behind the reader: what it was sent last may be lost with its connection, and it then asks for that again. */
static uint64_t room_for(const struct log *log, uint64_t position) {
    if (position == UINT64_MAX) return UINT64_MAX;
    uint64_t head = log->capacity / 2, ring = log->capacity - head;
    uint64_t needed_from = position - MIN(position, ring / 4 * 3);
    uint64_t end = MAX(needed_from, head) + ring;
    return end - MIN(end, log->spooled);
}

/* Returns how many of the bytes it took. */
static size_t spool_some(struct log *log, enum stream stream, const uint8_t *data, size_t size) {
    uint64_t slowest = slowest_reader(log);
    size_t taken = 0;
    for (uint64_t room; taken < size && (room = room_for(log, slowest)) > 0;) {
        size_t piece = (size_t)MIN(MIN(size - taken, MAX_PAYLOAD), room);
        if (log->capacity > 0) {
            uint64_t position = position_of(log, log->spooled);
            uint64_t boundary = position < MIN_CAPACITY ? MIN(log->capacity, MIN_CAPACITY) : log->capacity;
            piece = (size_t)MIN(piece, boundary - position);
            if (!spool_write(&log->bytes, position, data + taken, piece) ||
                !mark_stream(log, position, piece, stream)) {
                /* With no room to grow, the log becomes a ring of the size that it has. */
                if (log->spooled < log->capacity) log->capacity = log->spooled;
                else if (slowest >= log->spooled) drop_contents(log);
                else break;
                continue;
            }
        }
        taken += piece;
        log->spooled += piece;
        if (log->spooled > log->capacity) {
            log->head_end = log->capacity / 2;
            log->tail_start = log->spooled - (log->capacity - log->head_end);
        }
    }
    return taken;
}

void log_append(struct log *log, enum stream stream, const uint8_t *data, size_t size) {
    size_t taken = log->backlog ? 0 : spool_some(log, stream, data, size);
    log->counts[stream] += size;
    if (taken == size) return;
    struct piece *piece = allocate(sizeof *piece + size - taken);
    struct piece **last = &log->backlog;
    piece->stream = stream;
    piece->end = size - taken;
    memcpy(piece->data, data + taken, piece->end);
    while (*last) last = &(*last)->next;
    *last = piece;
}

bool log_flush(struct log *log) {
    for (struct piece *piece; (piece = log->backlog);) {
        piece->start += spool_some(log, piece->stream, piece->data + piece->start, piece->end - piece->start);
        if (piece->start < piece->end) {
            int64_t grace = log->expected_until - clock_ms(CLOCK_MONOTONIC);
            if (grace >= 0) loop_wake_within(grace + 1);
            else if (log_awaits_absent_reader(log)) loop_wake_within(1);
            return false;
        }
        log->backlog = piece->next;
        free(piece);
    }
    return true;
}

bool log_awaits_absent_reader(const struct log *log) {
    return log->backlog && slowest_of(log->readers) >= log_total(log);
}

void log_close(struct log *log) {
    if (log->bytes.size == 0) return;
    log->older = newest;
    if (newest) newest->newer = log;
    else oldest = log;
    newest = log;
}

static size_t read_backlog(const struct log *log, uint64_t offset, enum stream *stream, uint8_t *data, size_t size) {
    uint64_t skip = offset - log->spooled;
    for (const struct piece *piece = log->backlog; piece; piece = piece->next) {
        size_t length = piece->end - piece->start;
        if (skip < length) {
            size = MIN(size, length - (size_t)skip);
            *stream = piece->stream;
            memcpy(data, piece->data + piece->start + skip, size);
            return size;
        }
        skip -= length;
    }
    return 0;
}

/* Reads one contiguous run of one stream. It stops where the ring wraps or the backlog begins. */
static size_t read_run(struct log *log, uint64_t *offset, uint64_t end, enum stream *stream, uint8_t *data,
                       size_t size) {
    if (*offset >= log->head_end && *offset < log->tail_start) *offset = log->tail_start;
    if (*offset >= end) return 0;
    size = (size_t)MIN(MIN(size, MAX_PAYLOAD), end - *offset);
    if (*offset >= log->spooled) return read_backlog(log, *offset, stream, data, size);
    uint64_t position = position_of(log, *offset);
    uint64_t run_end = *offset < log->head_end ? log->head_end : log->spooled;
    size = (size_t)MIN(size, MIN(run_end - *offset, log->capacity - position));

    size_t first = position % 8, bit = first;
    bool readable = spool_read(&log->streams, position / 8, bits, bytes_of_bits(position, size));
    *stream = bits[0] >> first & 1 ? STDERR : STDOUT;
    while (bit < first + size) {
        if (bit % 8 == 0 && bits[bit / 8] == (*stream == STDERR ? 0xff : 0)) bit += 8;
        else if ((bits[bit / 8] >> bit % 8 & 1) == (*stream == STDERR)) bit++;
        else break;
    }
    size = MIN(size, bit - first);
    if (readable && spool_read(&log->bytes, position, data, size)) return size;
    drop_contents(log);
    return read_run(log, offset, end, stream, data, size);
}

size_t log_read(struct log *log, uint64_t *offset, uint64_t end, enum stream *stream, uint8_t *data, size_t size) {
    size_t taken = read_run(log, offset, end, stream, data, size);
    while (taken > 0 && taken < size) {
        uint64_t next = *offset + taken;
        enum stream its_stream;
        size_t more = read_run(log, &next, end, &its_stream, data + taken, size - taken);
        if (more == 0 || next != *offset + taken || its_stream != *stream) break;
        taken += more;
    }
    return taken;
}
