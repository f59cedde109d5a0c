/* Implements the file operations that transfer no contents. */
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/system.h"
#include "operations.h"
#include "walk.h"
#include "worker.h"

static void put_entry(const struct visit *entry) {
    const struct stat *status = &entry->status;
    char target[PATH_MAX] = "";
    if (S_ISLNK(status->st_mode) && readlinkat(entry->dir, entry->name, target, sizeof target - 1) < 0) *target = '\0';
    put_u8(&worker_output, (uint8_t)kind_of(status->st_mode));
    put_u32(&worker_output, status->st_mode & 07777);
    put_u32(&worker_output, status->st_uid);
    put_u32(&worker_output, status->st_gid);
    put_u64(&worker_output, (uint64_t)status->st_size);
    put_u64(&worker_output, (uint64_t)status->st_mtim.tv_sec * 1000 + (uint64_t)status->st_mtim.tv_nsec / 1000000);
    put_text(&worker_output, entry->path);
    put_text(&worker_output, target);
    worker_flush_if_full();
}

void stat_path(struct reader *request) {
    struct visit entry = {.dir = AT_FDCWD};
    entry.name = entry.path = take_text(request);
    worker_check(request);
    if (lstat(entry.path, &entry.status) < 0) worker_fail_at(entry.path);
    put_entry(&entry);
}

struct search {
    const char *pattern;
    unsigned max_depth;
    uint32_t remaining;
};

static bool report_match(const struct visit *entry, void *context) {
    struct search *search = context;
    if (entry->depth == 0 && !S_ISDIR(entry->status.st_mode)) worker_fail(SUBJECT_PATH, ENOTDIR, entry->path);
    if (entry->depth > 0 && search->remaining > 0 && fnmatch(search->pattern, entry->name, 0) == 0) {
        put_entry(entry);
        search->remaining--;
    }
    return search->remaining > 0 && entry->depth < search->max_depth;
}

void list_folder(struct reader *request) {
    const char *path = take_text(request);
    struct search search = {"*", 1, take_u32(request)};
    worker_check(request);
    walk(path, SKIP_NONE, report_match, &search);
}

void find_names(struct reader *request) {
    const char *path = take_text(request);
    struct search search = {.max_depth = MAX_DEPTH};
    search.pattern = take_text(request);
    search.remaining = take_u32(request);
    worker_check(request);
    walk(path, SKIP_BELOW_ROOT, report_match, &search);
}

void make_path(struct reader *request) {
    const char *path = take_text(request);
    mode_t mode = take_u32(request) & 07777;
    worker_check(request);
    bool existed = access(path, F_OK) == 0;
    if (!make_folders(path, mode) || (!existed && chmod(path, mode) < 0)) worker_fail_at(path);
}

/* Copies a file, link or folder, for a move that rename cannot do. */
static bool copy_entry(const struct visit *entry, void *context) {
    const char **ends = context;
    char path[PATH_MAX], target[PATH_MAX] = "";
    if (snprintf(path, sizeof path, "%s/%s", ends[1], entry->path + strlen(ends[0])) >= (int)sizeof path)
        worker_fail(SUBJECT_PATH, ENAMETOOLONG, entry->path);
    if (entry->depth == 0) path[strlen(ends[1])] = '\0';
    const struct stat *status = &entry->status;
    bool ok;
    if (S_ISDIR(status->st_mode)) {
        ok = mkdir(path, S_IRWXU) == 0;
    } else if (S_ISLNK(status->st_mode)) {
        ok = readlinkat(entry->dir, entry->name, target, sizeof target - 1) >= 0 && symlink(target, path) == 0;
    } else if (S_ISREG(status->st_mode)) {
        static char data[65536];
        int from = openat(entry->dir, entry->name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        int to = from < 0 ? -1 : open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        ssize_t size = -1;
        while (to >= 0 && (size = read(from, data, sizeof data)) > 0 && write_all(to, data, (size_t)size)) {}
        ok = size == 0;
        close_fd(&from);
        close_fd(&to);
    } else {
        ok = mknod(path, status->st_mode, status->st_rdev) == 0;
    }
    const struct timespec times[] = {status->st_atim, status->st_mtim};
    mode_t mode = (status->st_mode & 07777) | (S_ISDIR(status->st_mode) && geteuid() != 0 ? S_IRWXU : 0);
    if (ok && lchown(path, status->st_uid, status->st_gid) < 0) mode &= 0777; /* `mv` drops these bits too. */
    if (!ok || (!S_ISLNK(status->st_mode) && chmod(path, mode) < 0) ||
        utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW) < 0)
        worker_fail_at(entry->path);
    return true;
}

static char partial_copy[PATH_MAX];

static void discard_partial_copy(void) { remove_tree(partial_copy, true); }

/* An overlay refuses to rename a folder that came with the image, just as between file systems. */
static void move_by_copy(const char *source, const struct stat *status, const char *destination) {
    const char *slash = strrchr(destination, '/');
    int folder_length = slash ? (int)(slash + 1 - destination) : 0;
    if (snprintf(partial_copy, sizeof partial_copy, "%.*s" TEMPORARY_PREFIX "%d.tmp", folder_length, destination,
                 getpid()) >= (int)sizeof partial_copy)
        worker_fail(SUBJECT_PATH, ENAMETOOLONG, destination);
    if (atexit(discard_partial_copy) != 0) worker_fail(SUBJECT_RESOURCES, ENOMEM, "");
    const char *ends[] = {source, partial_copy};
    if (S_ISDIR(status->st_mode)) walk(source, SKIP_NONE, copy_entry, ends);
    else copy_entry(&(struct visit){AT_FDCWD, source, source, 0, *status}, ends);
    if (rename(partial_copy, destination) < 0) worker_fail_at(destination);
    files_changed = true;
    if (!remove_tree(source, false)) worker_fail_at(source);
}

void move_path(struct reader *request) {
    const char *source = take_text(request);
    const char *destination = take_text(request);
    struct stat status;
    worker_check(request);
    if (lstat(source, &status) < 0) worker_fail_at(source);
    size_t length = strlen(source);
    if (!strncmp(source, destination, length) && destination[length] == '/' && destination[length + 1])
        worker_fail(SUBJECT_PATH, EINVAL, destination);
    if (!make_parents(destination)) worker_fail_at(destination);
    if (rename(source, destination) == 0) return;
    if (errno != EXDEV) worker_fail_at(destination);
    move_by_copy(source, &status, destination);
}

void remove_path(struct reader *request) {
    const char *path = take_text(request);
    bool recursive = take_u8(request);
    worker_check(request);
    if (fnmatch("*/..", path, 0) == 0 || fnmatch("*/../", path, 0) == 0 || !strcmp(path, "/"))
        worker_fail(SUBJECT_PATH, EINVAL, path); /* `rm` refuses these too. */
    if (recursive ? !remove_tree(path, false) : remove(path) < 0) worker_fail_at(path);
}
