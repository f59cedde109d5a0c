/* Small wrappers around the C library, shared by the guest, the launcher and the init. */
#ifndef SANDYARD_SYSTEM_H
#define SANDYARD_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

/* These end the program when memory runs out. `allocate` returns zeroed memory. */
void *allocate(size_t size);
void *reallocate(void *memory, size_t size);
char *duplicate(const char *text);

/* Returns bytes that are to be freed. */
uint8_t *from_hex(const char *hex, size_t *size);

int64_t clock_ms(clockid_t clock);
bool write_all(int fd, const void *data, size_t size);

/* Reads a short file as a string. */
bool read_text(int dir, const char *path, char *text, size_t capacity);

/* Closes *fd if it is open, keeping errno, and sets it to -1. */
void close_fd(int *fd);
bool set_nonblocking(int fd);

/* Moves fds[i] to descriptor i and closes every other one. A negative entry stays closed. */
bool keep_only(const int *fds, int count);

bool is_dot_or_dot_dot(const char *name);

#endif
