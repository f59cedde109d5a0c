/* What a file system says of itself, and of its files beyond their contents. */
#include <errno.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/xattr.h>

#include "operations.h"
#include "walk.h"
#include "worker.h"

void report_space(struct reader *request) {
    const char *path = take_text(request);
    struct statfs space;
    worker_check(request);
    if (statfs(path, &space) < 0) worker_fail_at(path);
    put_u64(&worker_output, space.f_blocks * (uint64_t)space.f_frsize);
    put_u64(&worker_output, (space.f_blocks - space.f_bfree) * (uint64_t)space.f_frsize);
    put_u64(&worker_output, space.f_bavail * (uint64_t)space.f_frsize);
    put_u64(&worker_output, space.f_files);
    put_u64(&worker_output, space.f_ffree);
}

struct reach {
    unsigned depth;
    dev_t device;
};

static bool report_entry(const struct visit *entry, void *context) {
    static char names[65536], value[65536];
    struct reach *reach = context;
    if (entry->depth == 0) reach->device = entry->status.st_dev;
    if (S_ISDIR(entry->status.st_mode) && entry->status.st_dev != reach->device) return false;
    ssize_t size = llistxattr(entry->path, names, sizeof names);
    for (const char *name = names; name < names + size; name += strlen(name) + 1) {
        ssize_t length = strncmp(name, "user.", 5) ? -1 : lgetxattr(entry->path, name, value, sizeof value);
        if (length < 0) continue;
        put_text(&worker_output, entry->path);
        put_text(&worker_output, name);
        put_u32(&worker_output, (uint32_t)length + 1);
        put_raw(&worker_output, value, (size_t)length);
        put_u8(&worker_output, 0);
        worker_flush_if_full();
    }
    return entry->depth < reach->depth;
}

void report_xattrs(struct reader *request) {
    const char *path = take_text(request);
    struct reach reach = {.depth = take_u32(request)};
    worker_check(request);
    walk(path, PASS_OVER_BELOW_ROOT, report_entry, &reach);
}

void set_xattr(struct reader *request) {
    const char *path = take_text(request), *name = take_text(request);
    size_t size;
    const void *value = take_bytes(request, &size);
    worker_check(request);
    if (setxattr(path, name, value, size, 0) < 0) worker_fail_at(path);
}
