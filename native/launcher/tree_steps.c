/* The step that makes a tree of files from the changes that sandyard/backends/ssh/trees.py sends. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/system.h"
#include "plan.h"

enum { MOST_DEPTH = 300, MOST_LINKS = 40, PIECE = 1 << 16 };

/* Its path, its target and `size` bytes follow. */
struct change {
    uint32_t kind, mode, uid, gid;
    int64_t mtime;
    uint64_t size;
    uint32_t path_size, target_size;
};

static char piece[PIECE];

/* A switchboard's stream goes both ways. */
static bool receive(void *memory, size_t size) {
    for (char *next = memory; size > 0;) {
        ssize_t got = read(STDOUT_FILENO, next, size);
        if (got <= 0) return errno = EPIPE, false;
        next += got;
        size -= (size_t)got;
    }
    return true;
}

static bool receive_path(char path[PATH_MAX], size_t size) {
    if (size >= PATH_MAX) return errno = ENAMETOOLONG, false;
    path[size] = '\0';
    return receive(path, size);
}

/* Folders are made anew, and all else is linked. */
static bool twin(int from, const char *name, int to, const char *new_name, int depth) {
    struct stat status;
    if (fstatat(from, name, &status, AT_SYMLINK_NOFOLLOW) < 0) return false;
    if (!S_ISDIR(status.st_mode)) return linkat(from, name, to, new_name, 0) == 0;
    if (depth > MOST_DEPTH) return errno = ELOOP, false;
    if (mkdirat(to, new_name, 0700) < 0) return false;
    int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW, copy = openat(to, new_name, flags);
    DIR *listing = copy < 0 ? NULL : fdopendir(openat(from, name, flags));
    if (!listing) return false;
    for (struct dirent *entry; (errno = 0, entry = readdir(listing));)
        if (!is_dot_or_dot_dot(entry->d_name) && !twin(dirfd(listing), entry->d_name, copy, entry->d_name, depth + 1))
            return false;
    return !errno && closedir(listing) == 0 && fchown(copy, status.st_uid, status.st_gid) == 0 &&
           fchmod(copy, status.st_mode & 07777) == 0 &&
           futimens(copy, (struct timespec[]){status.st_mtim, status.st_mtim}) == 0 && close(copy) == 0;
}

static bool clear(const char *path) { return remove_tree(path, false) || errno == ENOENT || errno == ENOTDIR; }

static bool empty(const char *path) {
    DIR *listing = chdir(path) == 0 ? opendir(".") : NULL;
    if (!listing) return false;
    for (struct dirent *entry; (entry = readdir(listing));)
        if (!is_dot_or_dot_dot(entry->d_name) && !clear(entry->d_name)) return false;
    return closedir(listing) == 0 && chdir("/") == 0;
}

static bool set_time(const char *path, const struct change *change) {
    struct timespec time = {.tv_sec = change->mtime};
    return utimensat(AT_FDCWD, path, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool finish(const char *path, const struct change *change) {
    return lchown(path, change->uid, change->gid) == 0 && (change->kind == 'l' || chmod(path, change->mode) == 0) &&
           set_time(path, change);
}

/* Makes the folders that a path leads through and to, where they are missing, at the ends of links too. */
static bool provide(const char *path, const struct change *change, int links) {
    struct stat status;
    if (stat(path, &status) == 0) return errno = ENOTDIR, S_ISDIR(status.st_mode);
    if (errno != ENOENT) return false;
    char above[2 * PATH_MAX], target[PATH_MAX] = "";
    if (strlen(path) >= PATH_MAX || links > MOST_LINKS) return errno = ELOOP, false;
    char *name = strrchr(strcpy(above, path), '/');
    *name = '\0';
    if (*above && !provide(above, change, links)) return false;
    if (readlink(path, target, sizeof target - 1) < 0)
        return mkdir(path, 0700) == 0 ? finish(path, change) : errno == EEXIST;
    sprintf(*target == '/' ? above : name, "/%s", target);
    return provide(above, change, links + 1);
}

static bool receive_file(const char *path, uint64_t left) {
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    for (size_t size; fd >= 0 && (size = LESSER(left, PIECE)) > 0; left -= size)
        if (!receive(piece, size) || !write_all(fd, piece, size)) return false;
    return fd >= 0 && close(fd) == 0;
}

static bool apply(const struct change *change, const char *path, const char *target) {
    struct stat status;
    switch (change->kind) {
    case 'p': return provide(path, change, 0);
    case 'd':
        if (lstat(path, &status) == 0 && S_ISDIR(status.st_mode)) return finish(path, change);
        return clear(path) && mkdir(path, 0700) == 0 && finish(path, change);
    case 'f': return clear(path) && receive_file(path, change->size) && finish(path, change);
    case 'l': return clear(path) && symlink(target, path) == 0 && finish(path, change);
    case 'q': return clear(path) && mkfifo(path, 0600) == 0 && finish(path, change);
    case 'h': return clear(path) && link(target, path) == 0;
    case 'r': return clear(path);
    case 'e': return empty(path);
    case 't': /* only a folder's, since a file may be another tree's too */
        return lstat(path, &status) < 0 || !S_ISDIR(status.st_mode) || set_time(path, change);
    case 'x': /* not every file system has attributes */
        if (change->size > PIECE) return errno = EINVAL, false;
        return receive(piece, change->size) && (lsetxattr(path, target, piece, change->size, 0), true);
    default: return errno = EINVAL, false;
    }
}

/* With the tree as its root, so that links lead where they will in the sandbox, and never outside. */
static bool fill(const char *root, const char *below) {
    char path[PATH_MAX] = "", target[PATH_MAX];
    if (!(below ? twin(AT_FDCWD, below, AT_FDCWD, root, 0) : mkdir(root, 0755) == 0) || chroot(root) < 0 ||
        chdir("/") < 0)
        return report_failure("beginning a tree"), false;
    for (struct change change; receive(&change, sizeof change);) {
        if (change.kind == '.') return true;
        if (!receive_path(path, change.path_size) || !receive_path(target, change.target_size)) break;
        if (*path != '/' ? (errno = EINVAL, true) : !apply(&change, path, target)) break;
    }
    int cause = errno;
    for (char *newline; (newline = strchr(path, '\n'));) *newline = ' ';
    dprintf(sandbox.report, "failed %d entry %.200s\n", cause, path);
    return false;
}

/* unpack PARTIAL NAME [BELOW]: makes PARTIAL from the tree BELOW and the changes. Once that is whole and on disk, it
 * becomes NAME, unless another launcher was faster. */
static bool unpack(char **arguments) {
    int status;
    pid_t filler = fork();
    if (filler == 0) _exit(!fill(arguments[0], arguments[2]));
    if (filler < 0 || waitpid(filler, &status, 0) < 0) return false;
    if (status != 0) return errno = ECHILD, false;
    int folder = open(".", O_RDONLY | O_CLOEXEC);
    bool ok = folder >= 0 && syscall(SYS_syncfs, folder) == 0 &&
              (rename(arguments[0], arguments[1]) == 0 || errno == ENOTEMPTY || errno == EEXIST);
    close_fd(&folder);
    return ok;
}

const struct verb tree_verbs[] = {{"unpack", 2, unpack}, {NULL, 0, NULL}};
