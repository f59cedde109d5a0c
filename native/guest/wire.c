#include "wire.h"

#include <stdlib.h>
#include <string.h>

#include "../common/system.h"

uint8_t *buffer_reserve(struct buffer *buffer, size_t size) {
    if (buffer->data && buffer->capacity - buffer->end >= size) return buffer->data + buffer->end;
    size_t held = buffer_size(buffer);
    if (buffer->start > 0) memmove(buffer->data, buffer->data + buffer->start, held);
    buffer->start = 0;
    buffer->end = held;
    /* The capacity is twice what is held, so that moving the bytes down stays rare. */
    if (!buffer->data || buffer->capacity < 2 * held + size) {
        buffer->capacity = 2 * held + size;
        buffer->data = reallocate(buffer->data, buffer->capacity);
    }
    return buffer->data + buffer->end;
}

void buffer_consume(struct buffer *buffer, size_t size) {
    buffer->start += size;
    if (buffer->start == buffer->end) buffer->start = buffer->end = 0;
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}

void put_raw(struct buffer *buffer, const void *data, size_t size) {
    if (size == 0) return;
    memcpy(buffer_reserve(buffer, size), data, size);
    buffer->end += size;
}

static void put_number(struct buffer *buffer, uint64_t value, size_t size) {
    uint8_t bytes[8];
    for (size_t i = 0; i < size; i++) bytes[i] = (uint8_t)(value >> (8 * i));
    put_raw(buffer, bytes, size);
}

void put_u8(struct buffer *buffer, uint8_t value) { put_number(buffer, value, 1); }
void put_u32(struct buffer *buffer, uint32_t value) { put_number(buffer, value, 4); }
void put_u64(struct buffer *buffer, uint64_t value) { put_number(buffer, value, 8); }

void put_text(struct buffer *buffer, const char *text) {
    size_t size = strlen(text) + 1;
    put_u32(buffer, (uint32_t)size);
    put_raw(buffer, text, size);
}

static const uint8_t *take_raw(struct reader *reader, size_t size) {
    if (reader->bad || size > reader->left) {
        reader->bad = true;
        return NULL;
    }
    const uint8_t *bytes = reader->next;
    reader->next += size;
    reader->left -= size;
    return bytes;
}

static uint64_t take_number(struct reader *reader, size_t size) {
    const uint8_t *bytes = take_raw(reader, size);
    uint64_t value = 0;
    for (size_t i = 0; bytes && i < size; i++) value |= (uint64_t)bytes[i] << (8 * i);
    return value;
}

uint8_t take_u8(struct reader *reader) { return (uint8_t)take_number(reader, 1); }
uint32_t take_u32(struct reader *reader) { return (uint32_t)take_number(reader, 4); }
uint64_t take_u64(struct reader *reader) { return take_number(reader, 8); }

const uint8_t *take_bytes(struct reader *reader, size_t *size) {
    *size = take_u32(reader);
    const uint8_t *bytes = take_raw(reader, *size);
    if (!bytes) *size = 0;
    return bytes;
}

const char *take_text(struct reader *reader) {
    size_t size;
    const uint8_t *bytes = take_bytes(reader, &size);
    if (size > 0 && memchr(bytes, '\0', size) == bytes + size - 1) return (const char *)bytes;
    reader->bad = true;
    return "";
}

const char **take_texts(struct reader *reader) {
    size_t count = take_u32(reader);
    if (count > reader->left / 5) { /* The shortest text is a length and a NUL. */
        reader->bad = true;
        count = 0;
    }
    const char **texts = allocate((count + 1) * sizeof *texts);
    for (size_t i = 0; i < count; i++) texts[i] = take_text(reader);
    return texts;
}
