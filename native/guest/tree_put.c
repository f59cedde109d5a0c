/* Receives a file or a tree. Each file appears under its name only when whole and verified. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/system.h"
#include "operations.h"
#include "sha256.h"
#include "tree.h"
#include "walk.h"
#include "worker.h"

enum { MAX_SYMLINKS = 40 };

struct entry {
    uint8_t kind;
    uint32_t depth, mode;
    int64_t mtime;
    char name[PATH_MAX], target[PATH_MAX];
};

struct folder {
    int fd;
    bool created; /* A folder that existed already keeps its mode. */
    uint32_t mode;
    int64_t mtime;
    size_t path_length;
};

static struct folder folders[MAX_DEPTH + 1];
static size_t open_folders;
static char path[PATH_MAX + (MAX_DEPTH + 1) * (NAME_MAX + 1)]; /* Errors name the current entry by this. */
static struct sha256 whole;
static char temporary_name[64];
static int temporary_dir = -1;

static void discard_temporary(void) {
    if (temporary_dir >= 0) unlinkat(temporary_dir, temporary_name, 0);
}

static _Noreturn void reject(void) { worker_fail(SUBJECT_REQUEST, EBADMSG, path); }

static void receive_hashed(void *data, size_t size) {
    worker_receive_exactly(data, size);
    sha256_add(&whole, data, size);
}

static void receive_text(char *text, size_t size, size_t limit) {
    if (size > limit) reject();
    receive_hashed(text, size);
    text[size] = '\0';
    if (strlen(text) != size) reject();
}

static void receive_entry(struct entry *entry) {
    uint8_t bytes[ENTRY_HEADER];
    receive_hashed(bytes, sizeof bytes);
    struct reader header = {bytes, sizeof bytes, false};
    entry->kind = take_u8(&header);
    entry->depth = take_u32(&header);
    entry->mode = take_u32(&header);
    entry->mtime = (int64_t)take_u64(&header);
    uint32_t sizes = take_u32(&header);
    receive_text(entry->name, sizes & 0xffff, NAME_MAX);
    receive_text(entry->target, sizes >> 16, PATH_MAX - 1);
}

static void expect_digest(struct sha256 *hash, uint8_t digest[SHA256_SIZE]) {
    uint8_t claimed[SHA256_SIZE];
    sha256_finish(hash, digest);
    worker_receive_exactly(claimed, sizeof claimed);
    if (memcmp(claimed, digest, sizeof claimed) != 0) reject();
}

static struct timespec time_of(int64_t mtime) {
    const int64_t billion = 1000000000, fraction = (mtime % billion + billion) % billion;
    if (mtime == TIME_NOW) return (struct timespec){.tv_nsec = UTIME_OMIT};
    return (struct timespec){mtime / billion - (mtime % billion < 0), fraction};
}

static bool set_mode_and_time(int fd, uint32_t mode, int64_t mtime) {
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, time_of(mtime)};
    return fchmod(fd, mode & 07777) == 0 && (mtime == TIME_NOW || futimens(fd, times) == 0);
}

static void receive_contents(int fd) {
    struct sha256 file;
    sha256_start(&file);
    for (;;) {
        uint8_t bytes[4];
        worker_receive_exactly(bytes, sizeof bytes);
        size_t left = take_u32(&(struct reader){bytes, sizeof bytes, false});
        if (left == 0) break;
        while (left > 0) {
            size_t size = left;
            const uint8_t *data = worker_receive(&size);
            if (!write_all(fd, data, size)) worker_fail_at(path);
            sha256_add(&file, data, size);
            left -= size;
        }
    }
    uint8_t digest[SHA256_SIZE];
    expect_digest(&file, digest);
    sha256_add(&whole, digest, sizeof digest);
}

static void publish(int dir, const char *name) {
    if (renameat(dir, temporary_name, dir, name) < 0) worker_fail_at(path);
    temporary_dir = -1;
    files_changed = true;
}

/* Receives a file, and leaves it under its temporary name. */
static void receive_file(int dir, const struct entry *entry) {
    struct stat old;
    uint32_t mode = entry->mode == KEEP_MODE ? 0644 : entry->mode;
    bool replaces = fstatat(dir, entry->name, &old, AT_SYMLINK_NOFOLLOW) == 0 && !S_ISLNK(old.st_mode);
    if (replaces && !S_ISREG(old.st_mode)) worker_fail(SUBJECT_PATH, S_ISDIR(old.st_mode) ? EISDIR : ENXIO, path);
    /* A rename would get around the mode of a file that the user may not write. Its owner may give another mode. */
    bool owner_sets_mode = replaces && old.st_uid == geteuid() && entry->mode != KEEP_MODE;
    if (replaces && !owner_sets_mode && faccessat(dir, entry->name, W_OK, 0) < 0 && errno == EACCES && geteuid() != 0)
        worker_fail_at(path);
    temporary_name[strlen(TEMPORARY_PREFIX)] = replaces ? TEMPORARY_REPLACES : '0';
    int fd = openat(dir, temporary_name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) worker_fail_at(path);
    temporary_dir = dir;
    receive_contents(fd);
    if (replaces && entry->mode == KEEP_MODE)
        mode = old.st_mode & (fchown(fd, old.st_uid, old.st_gid) == 0 ? 07777U : 0777U);
    if (!set_mode_and_time(fd, mode, entry->mtime) || close(fd) < 0) worker_fail_at(path);
}

static void receive_link(int dir, const struct entry *entry) {
    temporary_name[strlen(TEMPORARY_PREFIX)] = '0';
    if (symlinkat(entry->target, dir, temporary_name) < 0) worker_fail_at(path);
    temporary_dir = dir;
    const struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, time_of(entry->mtime)};
    if (utimensat(dir, temporary_name, times, AT_SYMLINK_NOFOLLOW) < 0) worker_fail_at(path);
}

static void enter_folder(int dir, const struct entry *entry) {
    bool created = mkdirat(dir, entry->name, 0700) == 0;
    files_changed |= created;
    int cause = errno;
    int fd = openat(dir, entry->name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) worker_fail(SUBJECT_PATH, created || cause == EEXIST ? errno : cause, path);
    uint32_t mode = entry->mode == KEEP_MODE ? 0755 : entry->mode;
    folders[open_folders++] = (struct folder){fd, created, mode, entry->mtime, strlen(path)};
}

/* A folder gets its mode last, since that may forbid writing into it. */
static void leave_folders(size_t depth) {
    while (open_folders > depth) {
        struct folder *folder = &folders[--open_folders];
        path[folder->path_length] = '\0';
        if (folder->created && !set_mode_and_time(folder->fd, folder->mode, folder->mtime)) worker_fail_at(path);
        close_fd(&folder->fd);
    }
}

/* Opens the folder that holds `name`, and cuts `name` down to its last part. Like open(), a write
 * to a link goes to what the link points at. */
static int open_parent(char name[PATH_MAX]) {
    int dir = AT_FDCWD;
    for (int links = 0; links < MAX_SYMLINKS; links++) {
        char *slash = strrchr(name, '/');
        char *last = slash ? slash + 1 : name;
        char target[PATH_MAX] = "";
        if (!*last || is_dot_or_dot_dot(last)) worker_fail(SUBJECT_PATH, EISDIR, path);
        if (slash) *slash = '\0';
        const char *parent = ".";
        if (slash) parent = *name ? name : "/";
        int inner = openat(dir, parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
        if (inner < 0) worker_fail_at(path);
        close_fd(&dir);
        dir = inner;
        memmove(name, last, strlen(last) + 1);
        if (readlinkat(dir, name, target, sizeof target - 1) < 0) return dir;
        strcpy(name, target);
    }
    worker_fail(SUBJECT_PATH, ELOOP, path);
}

static void receive_below_root(struct entry *entry) {
    if (entry->depth == 0 || entry->depth > open_folders || entry->depth > MAX_DEPTH || !*entry->name ||
        strchr(entry->name, '/') || is_dot_or_dot_dot(entry->name))
        reject();
    leave_folders(entry->depth);
    const struct folder *parent = &folders[open_folders - 1];
    path[parent->path_length] = '/';
    strcpy(path + parent->path_length + 1, entry->name);
    switch (entry->kind) {
    case 'd': enter_folder(parent->fd, entry); return;
    case 'o': return;
    case 'f': receive_file(parent->fd, entry); break;
    case 'l': receive_link(parent->fd, entry); break;
    default: reject();
    }
    publish(parent->fd, entry->name);
}

void put_tree(struct reader *request) {
    static struct entry root, entry;
    const char *destination = take_text(request);
    worker_check(request);
    if (strlen(destination) >= PATH_MAX) worker_fail(SUBJECT_PATH, ENAMETOOLONG, "");
    strcpy(path, destination);
    snprintf(temporary_name, sizeof temporary_name, TEMPORARY_PREFIX "0%d-%lld.tmp", getpid(),
             (long long)clock_ms(CLOCK_REALTIME));
    if (atexit(discard_temporary) != 0) worker_fail(SUBJECT_RESOURCES, ENOMEM, "");

    sha256_start(&whole);
    receive_entry(&root);
    if (root.depth != 0 || (root.kind != 'f' && root.kind != 'd')) reject();
    strcpy(root.name, destination);
    if (!make_parents(destination)) worker_fail_at(path);
    int dir = root.kind == 'f' ? open_parent(root.name) : AT_FDCWD;
    if (root.kind == 'f') receive_file(dir, &root);
    else enter_folder(dir, &root);

    for (receive_entry(&entry); entry.kind != KIND_END; receive_entry(&entry)) receive_below_root(&entry);
    uint8_t digest[SHA256_SIZE];
    expect_digest(&whole, digest);
    leave_folders(0);
    if (root.kind == 'f') publish(dir, root.name);
    put_raw(&worker_output, digest, sizeof digest);
}
