/* Sends a file or a tree to the server. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "../common/system.h"
#include "operations.h"
#include "sha256.h"
#include "tree.h"
#include "walk.h"
#include "worker.h"

struct sending {
    bool file_only;
    struct sha256 whole;
};

static void put_header(struct sending *sending, char kind, unsigned depth, const struct stat *status, const char *name,
                       const char *target) {
    const int64_t furthest = INT64_MAX / 1000000000 - 1;
    int64_t seconds = GREATER(LESSER(status->st_mtim.tv_sec, furthest), -furthest);
    size_t before = buffer_size(&worker_output);
    put_u8(&worker_output, (uint8_t)kind);
    put_u32(&worker_output, depth);
    put_u32(&worker_output, status->st_mode & 07777);
    put_u64(&worker_output, (uint64_t)(seconds * 1000000000 + status->st_mtim.tv_nsec));
    put_u32(&worker_output, (uint32_t)(strlen(name) | strlen(target) << 16));
    put_raw(&worker_output, name, strlen(name));
    put_raw(&worker_output, target, strlen(target));
    sha256_add(&sending->whole, buffer_bytes(&worker_output) + before, buffer_size(&worker_output) - before);
}

static void put_contents(struct sending *sending, int fd, const char *path) {
    static uint8_t data[128 * 1024];
    struct sha256 file;
    sha256_start(&file);
    for (ssize_t size = 1; size > 0;) {
        if ((size = read(fd, data, sizeof data)) < 0) worker_fail_at(path);
        sha256_add(&file, data, (size_t)size);
        put_u32(&worker_output, (uint32_t)size);
        put_raw(&worker_output, data, (size_t)size);
        worker_flush_if_full();
    }
    uint8_t digest[SHA256_SIZE];
    sha256_finish(&file, digest);
    put_raw(&worker_output, digest, sizeof digest);
    sha256_add(&sending->whole, digest, sizeof digest);
}

static bool send_entry(const struct visit *entry, void *context) {
    struct sending *sending = context;
    struct stat status = entry->status;
    char kind = kind_of(status.st_mode), target[PATH_MAX] = "";
    int fd = -1;
    if (entry->depth == 0 && kind == 'o') worker_fail(ABOUT_PATH, ENXIO, entry->path);
    if (entry->depth == 0 && kind == 'd' && sending->file_only) worker_fail(ABOUT_PATH, EISDIR, entry->path);
    if (kind == 'l' && readlinkat(entry->dir, entry->name, target, sizeof target - 1) < 0) worker_fail_at(entry->path);
    if (kind == 'f') {
        fd = openat(entry->dir, entry->name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | (entry->depth ? O_NOFOLLOW : 0));
        if (fd < 0 || fstat(fd, &status) < 0) worker_fail_at(entry->path);
        if (!S_ISREG(status.st_mode)) worker_fail(ABOUT_PATH, ENXIO, entry->path);
    }
    put_header(sending, kind, entry->depth, &status, entry->depth ? entry->name : "", target);
    if (kind == 'f') put_contents(sending, fd, entry->path);
    close_fd(&fd);
    worker_flush_if_full();
    return true;
}

void get_tree(struct reader *request) {
    const char *path = take_text(request);
    struct sending sending = {.file_only = take_u8(request)};
    worker_check(request);
    sha256_start(&sending.whole);
    walk(path, PASS_OVER_NONE, send_entry, &sending);
    put_header(&sending, KIND_END, 0, &(struct stat){0}, "", "");
    uint8_t digest[SHA256_SIZE];
    sha256_finish(&sending.whole, digest);
    put_raw(&worker_output, digest, sizeof digest);
}
