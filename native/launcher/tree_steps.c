/* Implements the steps that make a tree of files from the changes that the ssh driver sends, and that start a writable
 * layer as its image's top folder was saved. */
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

enum { MAX_DEPTH = 300, MAX_SYMLINKS = 40, PIECE = 1 << 16 };

/* A change is followed by its path, its target and `size` bytes. */
struct change {
    uint32_t kind, mode, uid, gid;
    int64_t seconds, nanoseconds;
    uint64_t offset, size; /* A new file is at least `offset` bytes long. */
    uint32_t path_size, target_size;
};

static char piece[PIECE], names[PIECE];

/* This must equal ROOT_XATTR in sandyard/images/archives.py. */
static const char root_xattr[] = "user.overlay.sandyard-root";

static bool starts_with(const char *text, const char *start) { return strncmp(text, start, strlen(start)) == 0; }

/* Returns whether images keep an attribute. The others, such as SELinux labels, are the host's. */
static bool is_saved(const char *name) { return starts_with(name, "user.") || starts_with(name, "system.posix_acl_"); }

static bool copy_attributes(int from, int to, const struct stat *status) {
    if (fchown(to, status->st_uid, status->st_gid) < 0) return false;
    ssize_t size = flistxattr(from, names, sizeof names);
    if (size < 0 && errno != ENOTSUP) return false;
    for (const char *name = names; name - names < size; name += strlen(name) + 1) {
        if (!is_saved(name)) continue;
        ssize_t length = fgetxattr(from, name, piece, sizeof piece);
        if (length < 0 || fsetxattr(to, name, piece, (size_t)length, 0) < 0) return false;
    }
    return fchmod(to, status->st_mode & 07777) == 0;
}

/* Removes the ACLs that a new file has inherited, and all that a folder had in the layer below. */
static bool clear_attributes(const char *path) {
    ssize_t size = llistxattr(path, names, sizeof names);
    for (const char *name = names; name - names < size; name += strlen(name) + 1)
        if (is_saved(name) && lremovexattr(path, name) < 0) return false;
    return size >= 0 || errno == ENOTSUP;
}

/* Reads from stdout, since a multiplexer's stream goes both ways. */
static bool receive(void *memory, size_t size) {
    for (char *next = memory; size > 0;) {
        ssize_t got = read(STDOUT_FILENO, next, size);
        if (got <= 0) return fail_with(EPIPE);
        next += got;
        size -= (size_t)got;
    }
    return true;
}

static bool receive_path(char path[PATH_MAX], size_t size) {
    if (size >= PATH_MAX) return fail_with(ENAMETOOLONG);
    path[size] = '\0';
    return receive(path, size);
}

/* Copies a tree, with new folders and with hard links to everything else. */
static bool link_tree(int from, const char *name, int to, const char *new_name, int depth) {
    struct stat status;
    if (fstatat(from, name, &status, AT_SYMLINK_NOFOLLOW) < 0) return false;
    if (!S_ISDIR(status.st_mode)) return linkat(from, name, to, new_name, 0) == 0;
    if (depth > MAX_DEPTH) return fail_with(ELOOP);
    if (mkdirat(to, new_name, 0700) < 0) return false;
    int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW;
    int copy = openat(to, new_name, flags);
    DIR *listing = copy < 0 ? NULL : fdopendir(openat(from, name, flags));
    if (!listing) return false;
    for (struct dirent *entry; (entry = next_entry(listing));)
        if (!is_dot_or_dot_dot(entry->d_name) &&
            !link_tree(dirfd(listing), entry->d_name, copy, entry->d_name, depth + 1))
            return false;
    return !errno && copy_attributes(dirfd(listing), copy, &status) && closedir(listing) == 0 &&
           futimens(copy, (struct timespec[]){status.st_mtim, status.st_mtim}) == 0 && close(copy) == 0;
}

static bool remove_if_present(const char *path) {
    return remove_tree(path, false) || errno == ENOENT || errno == ENOTDIR;
}

static bool empty_folder(const char *path) {
    DIR *listing = chdir(path) == 0 ? opendir(".") : NULL;
    if (!listing) return false;
    for (struct dirent *entry; (entry = readdir(listing));)
        if (!is_dot_or_dot_dot(entry->d_name) && !remove_if_present(entry->d_name)) return false;
    return closedir(listing) == 0 && chdir("/") == 0;
}

static bool set_time(const char *path, const struct change *change) {
    struct timespec time = {.tv_sec = change->seconds, .tv_nsec = change->nanoseconds};
    return utimensat(AT_FDCWD, path, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool set_mode_and_time(const char *path, const struct change *change) {
    return (change->kind == 'l' || chmod(path, change->mode) == 0) && set_time(path, change);
}

static bool set_metadata(const char *path, const struct change *change) {
    return lchown(path, change->uid, change->gid) == 0 && clear_attributes(path) && set_mode_and_time(path, change);
}

/* Makes the folders that a path leads through and to, where they are missing, at the ends of links too. */
static bool ensure_folders(const char *path, const struct change *change, int links) {
    struct stat status;
    if (stat(path, &status) == 0) return S_ISDIR(status.st_mode) || fail_with(ENOTDIR);
    if (errno != ENOENT) return false;
    char above[2 * PATH_MAX], target[PATH_MAX] = "";
    if (strlen(path) >= PATH_MAX || links > MAX_SYMLINKS) return fail_with(ELOOP);
    char *name = strrchr(strcpy(above, path), '/');
    *name = '\0';
    if (*above && !ensure_folders(above, change, links)) return false;
    if (readlink(path, target, sizeof target - 1) < 0)
        return mkdir(path, 0700) == 0 ? set_metadata(path, change) : errno == EEXIST;
    sprintf(*target == '/' ? above : name, "/%s", target);
    return ensure_folders(above, change, links + 1);
}

static bool receive_data(int fd, uint64_t left) {
    for (size_t size; (size = MIN(left, PIECE)) > 0; left -= size)
        if (!receive(piece, size) || !write_all(fd, piece, size)) return false;
    return close(fd) == 0;
}

static bool receive_file(const char *path, const struct change *change) {
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    return fd >= 0 && (!change->offset || ftruncate(fd, (off_t)change->offset) == 0) && receive_data(fd, change->size);
}

static bool receive_extent(const char *path, const struct change *change) {
    int fd = open(path, O_WRONLY | O_NOFOLLOW);
    return fd >= 0 && lseek(fd, (off_t)change->offset, SEEK_SET) >= 0 && receive_data(fd, change->size);
}

static bool apply(const struct change *change, const char *path, const char *target) {
    struct stat status;
    switch (change->kind) {
    case 'p': return ensure_folders(path, change, 0);
    case 'd':
        if (lstat(path, &status) == 0 && S_ISDIR(status.st_mode)) return set_metadata(path, change);
        return remove_if_present(path) && mkdir(path, 0700) == 0 && set_metadata(path, change);
    case 'f': return remove_if_present(path) && receive_file(path, change) && set_metadata(path, change);
    case 'w': return receive_extent(path, change);
    case 'm': return set_mode_and_time(path, change);
    case 'l': return remove_if_present(path) && symlink(target, path) == 0 && set_metadata(path, change);
    case 'q': return remove_if_present(path) && mkfifo(path, 0600) == 0 && set_metadata(path, change);
    case 'h': return remove_if_present(path) && link(target, path) == 0;
    case 'r': return remove_if_present(path);
    case 'e': return empty_folder(path);
    case 't': /* This sets only a folder's time, since a file may belong to another tree too. */
        return lstat(path, &status) < 0 || !S_ISDIR(status.st_mode) || set_time(path, change);
    case 'X':
    case 'x': /* This one may fail, since not every file system has attributes. */
        if (change->size > PIECE) return fail_with(EINVAL);
        return receive(piece, change->size) &&
               (lsetxattr(path, target, piece, change->size, 0) == 0 || change->kind == 'x');
    default: return fail_with(EINVAL);
    }
}

/* Builds the tree in a chroot, so that links lead where they will in the sandbox, and never outside. */
static bool build_tree(const char *root, const char *below) {
    char path[PATH_MAX] = "", target[PATH_MAX];
    bool made = below ? link_tree(AT_FDCWD, below, AT_FDCWD, root, 0) : mkdir(root, 0755) == 0;
    if (!made || chroot(root) < 0 || chdir("/") < 0) {
        report_failure("beginning a tree");
        return false;
    }
    for (struct change change; receive(&change, sizeof change);) {
        if (change.kind == '.') return true;
        if (!receive_path(path, change.path_size) || !receive_path(target, change.target_size)) break;
        if (*path != '/') errno = EINVAL;
        if (*path != '/' || !apply(&change, path, target)) break;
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
    pid_t builder = fork();
    if (builder == 0) _exit(!build_tree(arguments[0], arguments[2]));
    if (builder < 0 || waitpid(builder, &status, 0) < 0) return false;
    if (status != 0) return fail_with(ECHILD);
    int folder = open(".", O_RDONLY | O_CLOEXEC);
    bool ok = folder >= 0 && syscall(SYS_syncfs, folder) == 0 &&
              (rename(arguments[0], arguments[1]) == 0 || errno == ENOTEMPTY || errno == EEXIST);
    close_fd(&folder);
    return ok;
}

/* mkdir-like PATH LAYER...: an overlay's root has the mode, owner and attributes of its upper folder. So a new one
 * takes those of the first LAYER that was saved with them. */
static bool make_folder_like(char **arguments) {
    struct stat status;
    if (lstat(arguments[0], &status) == 0) return true;
    if (!make_folders(arguments[0], 0755)) return false;
    char **layer = arguments + 1;
    while (*layer && getxattr(*layer, root_xattr, NULL, 0) < 0) layer++;
    if (!*layer) return true;
    int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    int from = open(*layer, flags);
    int to = open(arguments[0], flags);
    bool ok = from >= 0 && to >= 0 && fstat(from, &status) == 0 && copy_attributes(from, to, &status);
    close_fd(&from);
    close_fd(&to);
    return ok;
}

const struct verb tree_verbs[] = {{"unpack", 2, unpack}, {"mkdir-like", 1, make_folder_like}, {NULL, 0, NULL}};
