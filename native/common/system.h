/* Wraps the C library for the guest, the launcher and the init. */
#ifndef SANDYARD_SYSTEM_H
#define SANDYARD_SYSTEM_H

#include <dirent.h>
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* Sets errno and returns false, which is how most functions here fail. */
static inline bool fail_with(int error) {
    errno = error;
    return false;
}

/* These end the program when memory runs out. `allocate` returns zeroed memory. */
void *allocate(size_t size);
void *reallocate(void *memory, size_t size);
char *duplicate(const char *text);

/* Decodes hex digits. The caller frees the result. */
uint8_t *from_hex(const char *hex, size_t *size);

int64_t clock_ms(clockid_t clock);
bool write_all(int fd, const void *data, size_t size);

/* Reads a short file as a string. */
bool read_text(int dir, const char *path, char *text, size_t capacity);

/* Closes *fd if it is open, keeping errno, and sets it to -1. */
void close_fd(int *fd);
bool set_nonblocking(int fd);

/* Moves fds[i] to descriptor i and closes every other one. A negative entry stays closed. */
bool keep_only_fds(const int *fds, int count);

bool is_dot_or_dot_dot(const char *name);

/* Reads a folder's next entry. After a NULL, errno is 0 if that was the end of the listing. */
struct dirent *next_entry(DIR *listing);

#endif
