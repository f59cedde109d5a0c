#include "system.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_close_range
#define SYS_close_range 436
#endif

enum { EXIT_NO_MEMORY = 71, MAX_KEPT = 16 };

static void *checked(void *memory) {
    if (!memory) _exit(EXIT_NO_MEMORY);
    return memory;
}

void *allocate(size_t size) { return checked(calloc(1, size ? size : 1)); }
void *reallocate(void *memory, size_t size) { return checked(realloc(memory, size ? size : 1)); }
char *duplicate(const char *text) { return checked(strdup(text)); }

int64_t clock_ms(clockid_t clock) {
    struct timespec now;
    if (clock_gettime(clock, &now) < 0) abort();
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

bool write_all(int fd, const void *data, size_t size) {
    const char *next = data;
    while (size > 0) {
        ssize_t written = write(fd, next, size);
        if (written < 0 && errno == EINTR) continue;
        if (written < 0) return false;
        next += written;
        size -= (size_t)written;
    }
    return true;
}

bool read_text(int dir, const char *path, char *text, size_t capacity) {
    int fd = openat(dir, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return false;
    ssize_t size = read(fd, text, capacity - 1);
    close_fd(&fd);
    if (size < 0) return false;
    text[size] = '\0';
    return true;
}

void close_fd(int *fd) {
    int saved = errno;
    if (*fd >= 0) close(*fd);
    *fd = -1;
    errno = saved;
}

bool set_nonblocking(int fd) { return fcntl(fd, F_SETFL, O_NONBLOCK) == 0; }

static bool close_from(int first) {
    if (syscall(SYS_close_range, first, ~0U, 0) == 0) return true;
    /* Under gVisor, trying every number takes half a second. */
    DIR *open_ones = opendir("/proc/self/fd");
    for (struct dirent *entry; open_ones && (entry = readdir(open_ones));)
        if (atoi(entry->d_name) >= first && atoi(entry->d_name) != dirfd(open_ones)) close(atoi(entry->d_name));
    if (open_ones) return closedir(open_ones) == 0;
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0) return false;
    for (rlim_t fd = (rlim_t)first; fd < limit.rlim_cur; fd++) close((int)fd);
    return true;
}

bool keep_only_fds(const int *fds, int count) {
    int copies[MAX_KEPT];
    if (count > MAX_KEPT) return fail_with(EMFILE);
    /* Copy first: a source may sit on another entry's destination. */
    for (int i = 0; i < count; i++) {
        copies[i] = fds[i] < 0 ? -1 : fcntl(fds[i], F_DUPFD, count);
        if (fds[i] >= 0 && copies[i] < 0) return false;
    }
    for (int i = 0; i < count; i++) {
        if (copies[i] < 0) close(i);
        else if (dup2(copies[i], i) < 0) return false;
    }
    return close_from(count);
}

bool is_dot_or_dot_dot(const char *name) { return !strcmp(name, ".") || !strcmp(name, ".."); }

struct dirent *next_entry(DIR *listing) {
    errno = 0;
    return readdir(listing);
}

uint8_t *from_hex(const char *hex, size_t *size) {
    *size = strlen(hex) / 2;
    uint8_t *bytes = allocate(*size + 1);
    for (size_t i = 0; i < *size; i++)
        bytes[i] = (uint8_t)strtoul((char[]){hex[2 * i], hex[2 * i + 1], '\0'}, NULL, 16);
    return bytes;
}
