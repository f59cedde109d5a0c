#include "log.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../common/system.h"
#include "protocol.h"

enum { MOST_IN_MEMORY = 4096, LEAST_CAPACITY = 2048 };

/* For the whole sandbox. Closed logs are dropped, oldest first, to stay below these. */
static const uint64_t MEMORY_BUDGET = 8 << 20, FILE_BUDGET = (1ULL << 30) + (1ULL << 27);
static const unsigned MOST_FILES = 512;

static int folder = -1;
static uint64_t memory_used, file_used;
static unsigned files;
static struct log *oldest, *newest;

void logs_setup(int fd) { folder = fd; }

static void spool_free(struct spool *spool) {
    if (spool->fd >= 0) file_used -= spool->size, files--;
    else memory_used -= spool->size;
    close_fd(&spool->fd);
    free(spool->memory);
    *spool = (struct spool){.fd = -1};
}

static void lose_everything(struct log *log) {
    spool_free(&log->bytes);
    spool_free(&log->streams);
    log->capacity = log->head_end = 0;
    log->tail_start = log_total(log);
}

static bool drop_oldest(bool in_file) {
    struct log *log = oldest;
    while (log && (log->bytes.fd >= 0) != in_file) log = log->newer;
    if (!log) return false;
    *(log->older ? &log->older->newer : &oldest) = log->newer;
    *(log->newer ? &log->newer->older : &newest) = log->older;
    lose_everything(log);
    return true;
}

static bool write_at(int fd, const uint8_t *data, size_t size, uint64_t position) {
    return size == 0 || pwrite(fd, data, size, (off_t)position) == (ssize_t)size;
}

static int nameless_file(void) {
    static const char name[] = ".sandyard-log.tmp";
    int fd = openat(folder, ".", O_RDWR | O_TMPFILE | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0) return fd;
    fd = openat(folder, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600); /* an overlay before Linux 6.10 */
    if (unlinkat(folder, name, 0) < 0) close_fd(&fd);
    return fd;
}

static bool move_to_file(struct spool *spool) {
    while (files >= MOST_FILES && drop_oldest(true)) {}
    int fd = folder < 0 ? memfd_create("log", MFD_CLOEXEC) : nameless_file();
    if (fd < 0 || !write_at(fd, spool->memory, spool->size, 0)) return close_fd(&fd), false;
    uint64_t size = spool->size;
    spool_free(spool);
    *spool = (struct spool){.size = size, .fd = fd};
    file_used += size;
    files++;
    return true;
}

static bool spool_write(struct spool *spool, uint64_t position, const uint8_t *data, size_t size) {
    uint64_t end = GREATER(position + size, spool->size), growth = end - spool->size;
    if (spool->fd < 0 && end > MOST_IN_MEMORY && !move_to_file(spool)) return false;
    if (spool->fd >= 0) {
        while (growth > 0 && file_used + growth > FILE_BUDGET)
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
    size_t held = position < spool->size ? (size_t)LESSER(size, spool->size - position) : 0;
    memset(data + held, 0, size - held);
    if (held == 0) return true;
    if (spool->fd >= 0) return pread(spool->fd, data, held, (off_t)position) == (ssize_t)held;
    memcpy(data, spool->memory + position, held);
    return true;
}

/* Room for the bits of one piece, which may start and end in the middle of a byte. */
static uint8_t bits[MAX_PAYLOAD / 8 + 2];

static size_t bytes_of_bits(uint64_t position, size_t size) {
    return (size_t)((position + size + 7) / 8 - position / 8);
}

static bool mark_stream(struct log *log, uint64_t position, size_t size, enum stream stream) {
    if (stream == STDOUT && position / 8 >= log->streams.size) return true;
    size_t length = bytes_of_bits(position, size), bit = position % 8, end = bit + size;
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
    *log = (struct log){.bytes.fd = -1, .streams.fd = -1, .capacity = capacity};
}

void log_append(struct log *log, enum stream stream, const uint8_t *data, size_t size) {
    while (size > 0 && log->capacity > 0) {
        uint64_t total = log_total(log), position = position_of(log, total);
        uint64_t boundary = position < LEAST_CAPACITY ? LESSER(log->capacity, LEAST_CAPACITY) : log->capacity;
        size_t piece = (size_t)LESSER(LESSER(size, MAX_PAYLOAD), boundary - position);
        if (!spool_write(&log->bytes, position, data, piece) || !mark_stream(log, position, piece, stream)) {
            /* With no room to grow, the log becomes a ring of the size that it has. */
            if (total < log->capacity) log->capacity = total;
            else lose_everything(log);
            continue;
        }
        log->counts[stream] += piece;
        data += piece;
        size -= piece;
        if (total + piece > log->capacity) {
            log->head_end = log->capacity / 2;
            log->tail_start = total + piece - (log->capacity - log->head_end);
        }
    }
    log->counts[stream] += size;
    if (log->capacity == 0) lose_everything(log);
}

void log_close(struct log *log) {
    if (log->bytes.size == 0) return;
    log->older = newest;
    *(newest ? &newest->newer : &oldest) = log;
    newest = log;
}

size_t log_read(struct log *log, uint64_t *offset, enum stream *stream, uint8_t *data, size_t size) {
    if (*offset >= log->head_end && *offset < log->tail_start) *offset = log->tail_start;
    uint64_t end = *offset < log->head_end ? log->head_end : log_total(log);
    if (*offset >= end) return 0;
    uint64_t position = position_of(log, *offset);
    size = (size_t)LESSER(LESSER(size, MAX_PAYLOAD), LESSER(end - *offset, log->capacity - position));

    size_t first = position % 8, bit = first;
    bool readable = spool_read(&log->streams, position / 8, bits, bytes_of_bits(position, size));
    *stream = bits[0] >> first & 1 ? STDERR : STDOUT;
    while (bit < first + size) {
        if (bit % 8 == 0 && bits[bit / 8] == (*stream == STDERR ? 0xff : 0)) bit += 8;
        else if ((bits[bit / 8] >> bit % 8 & 1) == (*stream == STDERR)) bit++;
        else break;
    }
    size = LESSER(size, bit - first);
    if (readable && spool_read(&log->bytes, position, data, size)) return size;
    lose_everything(log);
    *offset = log->tail_start;
    return 0;
}
