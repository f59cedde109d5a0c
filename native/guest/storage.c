/* Implements the operations on free space, and on files' attributes, times and owners. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "operations.h"
#include "user.h"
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

struct xattr_walk {
    unsigned depth;
    bool for_saving; /* This adds ACLs, and what an engine's archive leaves out of a file's status. */
    dev_t device;
    uint64_t count; /* This counts the entries below the top that an archive can hold. */
};

static bool starts_with(const char *text, const char *start) { return strncmp(text, start, strlen(start)) == 0; }

static void put_attribute(const char *path, const char *name, const void *value, size_t size) {
    put_text(&worker_output, path);
    put_text(&worker_output, name);
    put_u32(&worker_output, (uint32_t)size + 1);
    put_raw(&worker_output, value, size);
    put_u8(&worker_output, 0);
    worker_flush_if_full();
}

/* An engine leaves out the top folder, cuts times to whole seconds, and takes a name with .wh. for a deletion. */
static void report_status(const struct visit *entry) {
    const struct stat *status = &entry->status;
    const int64_t numbers[] = {status->st_mtim.tv_sec, status->st_mtim.tv_nsec, status->st_mode & 07777, status->st_uid,
                               status->st_gid};
    if (entry->depth == 0 || status->st_mtim.tv_nsec || starts_with(entry->name, ".wh."))
        put_attribute(entry->path, "status", numbers, sizeof numbers);
}

static bool report_entry(const struct visit *entry, void *context) {
    static char names[65536], value[65536];
    struct xattr_walk *xattr_walk = context;
    if (entry->depth == 0) xattr_walk->device = entry->status.st_dev;
    if (S_ISDIR(entry->status.st_mode) && entry->status.st_dev != xattr_walk->device) return false;
    if (xattr_walk->for_saving) report_status(entry);
    if (entry->depth > 0 && !S_ISSOCK(entry->status.st_mode)) xattr_walk->count++;
    ssize_t size = llistxattr(entry->path, names, sizeof names);
    for (const char *name = names; name < names + size; name += strlen(name) + 1) {
        bool wanted = starts_with(name, "user.") || (xattr_walk->for_saving && starts_with(name, "system.posix_acl_"));
        ssize_t length = wanted ? lgetxattr(entry->path, name, value, sizeof value) : -1;
        if (length >= 0) put_attribute(entry->path, name, value, (size_t)length);
    }
    return entry->depth < xattr_walk->depth;
}

void report_xattrs(struct reader *request) {
    const char *path = take_text(request);
    struct xattr_walk xattr_walk = {.depth = take_u32(request)};
    xattr_walk.for_saving = request->left > 0 && take_u8(request);
    worker_check(request);
    walk(path, SKIP_BELOW_ROOT, report_entry, &xattr_walk);
    if (xattr_walk.for_saving) put_attribute(path, "count", &xattr_walk.count, sizeof xattr_walk.count);
}

void set_times(struct reader *request) {
    take_text(request); /* This skips the folder, which only names the call in an error. */
    while (request->left > 0) {
        const char *path = take_text(request);
        struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}};
        times[1].tv_sec = (time_t)take_u64(request);
        times[1].tv_nsec = take_u32(request);
        worker_check(request);
        if (utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW) < 0) worker_fail_at(path);
    }
}

void set_access(struct reader *request) {
    const char *path = take_text(request);
    uint32_t mode = take_u32(request);
    uint32_t uid = take_u32(request);
    uint32_t gid = take_u32(request);
    worker_check(request);
    if (chown(path, uid, gid) < 0 || chmod(path, mode & 07777) < 0) worker_fail_at(path);
}

struct chown_request {
    struct stat top;
    struct user user;
};

static void chown_entry(const struct visit *entry, const struct chown_request *chown_request) {
    const struct stat *status = &entry->status;
    gid_t gid = status->st_gid == chown_request->top.st_gid ? chown_request->user.gid : status->st_gid;
    /* A chown clears those bits. */
    bool has_set_id = !S_ISLNK(status->st_mode) && (status->st_mode & (S_ISUID | S_ISGID));
    if (fchownat(entry->dir, entry->name, chown_request->user.uid, gid, AT_SYMLINK_NOFOLLOW) < 0 ||
        (has_set_id && fchmodat(entry->dir, entry->name, status->st_mode & 07777, 0) < 0))
        worker_fail_at(entry->path);
}

/* A device's number would not tell, since two mounts can be of one file system. Not every C library has statx. */
static bool is_mount_point(const struct visit *entry) {
    enum { MOUNT_ROOT = 0x2000 };
    struct {
        uint64_t mask_and_block_size, attributes, rest[30];
    } status;
    return syscall(SYS_statx, entry->dir, entry->name, AT_SYMLINK_NOFOLLOW, 0, &status) == 0 &&
           status.attributes & MOUNT_ROOT;
}

static bool chown_if_owned(const struct visit *entry, void *context) {
    const struct chown_request *chown_request = context;
    if (entry->depth > 0 && is_mount_point(entry)) return false;
    if (entry->depth > 0 && entry->status.st_uid == chown_request->top.st_uid) chown_entry(entry, chown_request);
    return true;
}

/* Makes a user the owner of a folder, and of all in it that the folder's owner has. It does nothing for root. The
 * folder itself changes last, so that a second call finishes an interrupted one, and does nothing after a complete
 * one. */
void chown_folder(struct reader *request) {
    static struct chown_request chown_request;
    const char *path = take_text(request);
    const char *owner = take_text(request);
    worker_check(request);
    if (!user_find(owner, &chown_request.user)) worker_fail(SUBJECT_USER, errno, "");
    if (stat(path, &chown_request.top) < 0) worker_fail_at(path);
    if (chown_request.user.uid == 0 || chown_request.user.uid == chown_request.top.st_uid) return;
    walk(path, SKIP_NONE, chown_if_owned, &chown_request);
    char inside[PATH_MAX + 2]; /* The path may end in a link. */
    snprintf(inside, sizeof inside, "%s%s", path, S_ISDIR(chown_request.top.st_mode) ? "/." : "");
    chown_entry(&(struct visit){.dir = AT_FDCWD, .name = inside, .path = path, .status = chown_request.top},
                &chown_request);
}

void set_xattr(struct reader *request) {
    const char *path = take_text(request);
    const char *name = take_text(request);
    size_t size;
    const void *value = take_bytes(request, &size);
    worker_check(request);
    if (setxattr(path, name, value, size, 0) < 0) worker_fail_at(path);
}
