/* Sends a file or a tree to the server. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "../common/system.h"
#include "operations.h"
#include "sha256.h"
#include "tree.h"
#include "walk.h"
#include "worker.h"

struct download {
    bool file_only;
    struct sha256 whole;
};

static void put_header(struct download *download, char kind, unsigned depth, const struct stat *status,
                       const char *name, const char *target) {
    const int64_t furthest = INT64_MAX / 1000000000 - 1;
    int64_t seconds = MAX(MIN(status->st_mtim.tv_sec, furthest), -furthest);
    size_t before = buffer_size(&worker_output);
    put_u8(&worker_output, (uint8_t)kind);
    put_u32(&worker_output, depth);
    put_u32(&worker_output, status->st_mode & 07777);
    put_u64(&worker_output, (uint64_t)(seconds * 1000000000 + status->st_mtim.tv_nsec));
    put_u32(&worker_output, (uint32_t)(strlen(name) | strlen(target) << 16));
    put_raw(&worker_output, name, strlen(name));
    put_raw(&worker_output, target, strlen(target));
    sha256_add(&download->whole, buffer_bytes(&worker_output) + before, buffer_size(&worker_output) - before);
}

static void put_contents(struct download *download, int fd, const char *path) {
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
    sha256_add(&download->whole, digest, sizeof digest);
}

/* Under an ACL, the group's bits are an upper limit for all whom it names. The stream carries no ACL, so the group must
 * get only its own permissions. An ACL is a u32 version, then entries of u16 tag, u16 permissions and u32 ID. */
static mode_t mode_without_acl(const char *path, int fd, mode_t mode) {
    enum { GROUP_TAG = 0x04 };
    static uint8_t acl[65536];
    const char *name = "system.posix_acl_access";
    ssize_t size = fd >= 0 ? fgetxattr(fd, name, NULL, 0) : getxattr(path, name, NULL, 0);
    if (size > 0) size = fd >= 0 ? fgetxattr(fd, name, acl, sizeof acl) : getxattr(path, name, acl, sizeof acl);
    for (ssize_t at = 4; at + 8 <= size; at += 8)
        if (acl[at] == GROUP_TAG) return mode & ~((~(mode_t)acl[at + 2] & 7) << 3);
    return mode;
}

static bool send_entry(const struct visit *entry, void *context) {
    struct download *download = context;
    struct stat status = entry->status;
    char kind = kind_of(status.st_mode);
    char target[PATH_MAX] = "";
    int fd = -1;
    if (entry->depth == 0 && kind == 'o') worker_fail(SUBJECT_PATH, ENXIO, entry->path);
    if (entry->depth == 0 && kind == 'd' && download->file_only) worker_fail(SUBJECT_PATH, EISDIR, entry->path);
    if (kind == 'l' && readlinkat(entry->dir, entry->name, target, sizeof target - 1) < 0) worker_fail_at(entry->path);
    if (kind == 'f') {
        fd = openat(entry->dir, entry->name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | (entry->depth ? O_NOFOLLOW : 0));
        if (fd < 0 || fstat(fd, &status) < 0) worker_fail_at(entry->path);
        if (!S_ISREG(status.st_mode)) worker_fail(SUBJECT_PATH, ENXIO, entry->path);
    }
    if (kind == 'f' || kind == 'd') status.st_mode = mode_without_acl(entry->path, fd, status.st_mode);
    put_header(download, kind, entry->depth, &status, entry->depth ? entry->name : "", target);
    if (kind == 'f') put_contents(download, fd, entry->path);
    close_fd(&fd);
    worker_flush_if_full();
    return true;
}

void get_tree(struct reader *request) {
    const char *path = take_text(request);
    struct download download = {.file_only = take_u8(request)};
    worker_check(request);
    sha256_start(&download.whole);
    walk(path, SKIP_NONE, send_entry, &download);
    put_header(&download, KIND_END, 0, &(struct stat){0}, "", "");
    uint8_t digest[SHA256_SIZE];
    sha256_finish(&download.whole, digest);
    put_raw(&worker_output, digest, sizeof digest);
}
