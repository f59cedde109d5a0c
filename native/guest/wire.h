/* Provides growing byte buffers, and the little-endian fields that messages are made of. */
#ifndef SANDYARD_WIRE_H
#define SANDYARD_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Holds data[start..end). All zeroes is an empty buffer. */
struct buffer {
    uint8_t *data;
    size_t start, end, capacity;
};

static inline size_t buffer_size(const struct buffer *buffer) { return buffer->end - buffer->start; }
static inline uint8_t *buffer_bytes(const struct buffer *buffer) {
    return buffer->data ? buffer->data + buffer->start : NULL;
}

/* Returns room for `size` more bytes. The caller adds what it filled to `end`. */
uint8_t *buffer_reserve(struct buffer *buffer, size_t size);
void buffer_consume(struct buffer *buffer, size_t size);
void buffer_free(struct buffer *buffer);

void put_raw(struct buffer *buffer, const void *data, size_t size);
void put_u8(struct buffer *buffer, uint8_t value);
void put_u32(struct buffer *buffer, uint32_t value);
void put_u64(struct buffer *buffer, uint64_t value);
void put_text(struct buffer *buffer, const char *text);

/* A reader is the one place where lengths from outside are checked. After a field that does not fit, `bad` is set and
 * every further field reads as empty, so a caller tests it once, at the end. */
struct reader {
    const uint8_t *next;
    size_t left;
    bool bad;
};

uint8_t take_u8(struct reader *reader);
uint32_t take_u32(struct reader *reader);
uint64_t take_u64(struct reader *reader);
const uint8_t *take_bytes(struct reader *reader, size_t *size);
const char *take_text(struct reader *reader);

/* Returns a NULL-terminated array of strings that point into the message. The caller frees the array. */
const char **take_texts(struct reader *reader);

#endif
