#include "folders.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "system.h"

bool files_changed;

static bool changed(int result) {
    files_changed |= result == 0;
    return result == 0;
}

static bool make_folder(const char *path, mode_t mode) {
    if (changed(mkdir(path, mode))) return true;
    int cause = errno;
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode)) return true;
    errno = cause;
    return false;
}

bool make_parents(const char *path) {
    char partial[PATH_MAX];
    size_t length = strlen(path);
    if (length >= sizeof partial) return fail_with(ENAMETOOLONG);
    memcpy(partial, path, length + 1);
    while (length > 0 && partial[length - 1] == '/') length--;
    for (size_t i = 1; i < length; i++) {
        if (partial[i] != '/') continue;
        partial[i] = '\0';
        if (!make_folder(partial, 0755)) {
            if (errno == EEXIST) errno = ENOTDIR;
            return false;
        }
        partial[i] = '/';
    }
    return true;
}

bool make_folders(const char *path, mode_t mode) {
    if (make_folder(path, mode)) return true;
    return errno == ENOENT && make_parents(path) && make_folder(path, mode);
}

/* A folder on this stack waits to be emptied if `entered` is false, and otherwise to be removed. */
struct pending {
    struct pending *below;
    bool entered;
    dev_t parent_device;
    ino_t parent_inode;
    char name[];
};

static void push(struct pending **stack, const char *name) {
    struct pending *folder = allocate(sizeof *folder + strlen(name) + 1);
    strcpy(folder->name, name);
    folder->below = *stack;
    *stack = folder;
}

static void pop(struct pending **stack) {
    struct pending *folder = *stack;
    *stack = folder->below;
    free(folder);
}

/* Unlinks what is not a folder, and pushes the folders. */
static bool empty_folder(int dir, struct pending **stack) {
    int copy = fcntl(dir, F_DUPFD_CLOEXEC, 0);
    DIR *listing = copy < 0 ? NULL : fdopendir(copy);
    if (!listing) {
        close_fd(&copy);
        return false;
    }
    int cause = 0;
    while (!cause) {
        struct dirent *entry = next_entry(listing);
        if (!entry) {
            cause = errno;
            break;
        }
        if (is_dot_or_dot_dot(entry->d_name)) continue;
        if (entry->d_type != DT_DIR && changed(unlinkat(dir, entry->d_name, 0))) continue;
        if (entry->d_type == DT_DIR || errno == EISDIR) push(stack, entry->d_name);
        else if (errno != ENOENT) cause = errno;
    }
    closedir(listing);
    errno = cause;
    return !cause;
}

static bool enter(int *dir, struct pending **stack, bool force) {
    struct pending *folder = *stack;
    struct stat status;
    if (folder->below) {
        if (fstat(*dir, &status) < 0) return false;
        folder->parent_device = status.st_dev;
        folder->parent_inode = status.st_ino;
    }
    if (force && fstatat(*dir, folder->name, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISDIR(status.st_mode) &&
        (status.st_mode & S_IRWXU) != S_IRWXU && fchmodat(*dir, folder->name, S_IRWXU, 0) < 0 && errno != EPERM)
        return false;
    int inner = openat(*dir, folder->name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (inner < 0) return false;
    close_fd(dir);
    *dir = inner;
    folder->entered = true;
    return empty_folder(inner, stack);
}

static bool leave(int *dir, struct pending **stack) {
    struct pending *folder = *stack;
    int outer = AT_FDCWD;
    if (folder->below) {
        /* If the folder was moved meanwhile, ".." is somewhere that we must not touch. */
        struct stat status;
        outer = openat(*dir, "..", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        if (outer < 0) return false;
        if (fstat(outer, &status) < 0 || status.st_dev != folder->parent_device ||
            status.st_ino != folder->parent_inode) {
            close_fd(&outer);
            errno = EBUSY;
            return false;
        }
    }
    close_fd(dir);
    *dir = outer;
    if (!changed(unlinkat(outer, folder->name, AT_REMOVEDIR))) return false;
    pop(stack);
    return true;
}

bool remove_tree(const char *path, bool force) {
    if (changed(unlink(path))) return true;
    if (errno != EISDIR) return false;
    struct pending *stack = NULL;
    int dir = AT_FDCWD;
    bool ok = true;
    push(&stack, path);
    while (ok && stack) ok = stack->entered ? leave(&dir, &stack) : enter(&dir, &stack, force);
    int cause = errno;
    while (stack) pop(&stack);
    close_fd(&dir);
    errno = cause;
    return ok;
}
