/* Implements the steps that build the sandbox's file system. A mount is first made detached, in a slot. It is attached
 * only after `pivot`, so that no link in an image can lead a mount out of the new root. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/system.h"
#include "plan.h"

/* These come from the kernel's interface. Older C libraries lack them, and newer ones clash with <linux/mount.h>. */
enum { CALL_OPEN_TREE = 428, CALL_MOVE_MOUNT, CALL_FSOPEN, CALL_FSCONFIG, CALL_FSMOUNT, CALL_MOUNT_SETATTR = 442 };
enum { CALL_OPENAT2 = 437, RESOLVE_NO_LINKS = 4 };
enum { CLONE_TREE = 1, CLOSE_ON_EXEC = 1, RECURSIVE = 0x8000, FROM_EMPTY_PATH = 4, TO_FOLLOW_LINKS = 0x10 };
enum { SET_FLAG = 0, SET_STRING = 1, CREATE = 6, ATTRIBUTE_READ_ONLY = 1, ATTRIBUTE_IDMAP = 0x100000 };
enum { PROPAGATE_PRIVATE = 1 << 18, PROPAGATE_RECURSIVELY = 1 << 14, UNMOUNT_LAZILY = 2 };

/* In a sandbox, the first ID owns the files whose real owner is not mapped, and the second owns nothing. */
enum { UNMAPPED_ID = 65534, UNUSED_ID = 65535 };

struct attributes {
    uint64_t set, clear, propagation, user_namespace;
};

static bool set_attributes(int tree, struct attributes attributes) {
    return syscall(CALL_MOUNT_SETATTR, tree, "", AT_EMPTY_PATH | RECURSIVE, &attributes, sizeof attributes) == 0;
}

/* private: keeps later mounts from showing on the host. */
static bool make_private(char **arguments) {
    (void)arguments;
    return syscall(SYS_mount, NULL, "/", NULL, PROPAGATE_PRIVATE | PROPAGATE_RECURSIVELY, NULL) == 0;
}

static bool clone_into(const char *slot, int folder, const char *path, int flags, const char *wanted) {
    int tree = (int)syscall(CALL_OPEN_TREE, folder, path, CLONE_TREE | O_CLOEXEC | flags);
    struct attributes attributes = {.set = strtoull(wanted, NULL, 10), .propagation = PROPAGATE_PRIVATE};
    if (tree >= 0 && !set_attributes(tree, attributes)) close_fd(&tree);
    return slot_set(slot, tree);
}

/* tree SLOT PATH ATTRIBUTES [recursive]: makes a detached bind mount. */
static bool clone_tree(char **arguments) {
    return clone_into(arguments[0], AT_FDCWD, arguments[1], arguments[3] ? RECURSIVE : 0, arguments[2]);
}

/* tree-with-no-link SLOT PATH ATTRIBUTES: makes a recursive one, of a folder or a regular file that somebody else may
 * be changing. */
static bool clone_tree_with_no_link(char **arguments) {
    struct {
        uint64_t flags, mode, resolve;
    } how = {O_PATH | O_CLOEXEC, 0, RESOLVE_NO_LINKS};
    struct stat status;
    int source = (int)syscall(CALL_OPENAT2, AT_FDCWD, arguments[1], &how, sizeof how);
    bool ok = source >= 0 && fstat(source, &status) == 0 &&
              (S_ISDIR(status.st_mode) || S_ISREG(status.st_mode) || fail_with(ENOTDIR)) &&
              clone_into(arguments[0], source, "", AT_EMPTY_PATH | RECURSIVE, arguments[2]);
    close_fd(&source);
    return ok;
}

/* read-only PATH: changes that one mount, and none of those on it. */
static bool make_read_only(char **arguments) {
    struct attributes attributes = {.set = ATTRIBUTE_READ_ONLY};
    return syscall(CALL_MOUNT_SETATTR, AT_FDCWD, arguments[0], 0, &attributes, sizeof attributes) == 0;
}

static int open_of_process(pid_t pid, const char *name, int flags) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return open(path, flags | O_CLOEXEC);
}

/* idmap-only SLOT UID_MAP GID_MAP: maps only these IDs in this tree. Such a map can come only from a user namespace,
 * so a child holds one for a moment. */
static bool map_tree_only(char **arguments) {
    pid_t parent = getpid();
    pid_t holder = (pid_t)syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, NULL, NULL, NULL, NULL);
    if (holder == 0) {
        while (getppid() == parent) sleep(1);
        _exit(0);
    }
    if (holder < 0) return false;
    int users = open_of_process(holder, "uid_map", O_WRONLY), groups = open_of_process(holder, "gid_map", O_WRONLY);
    int namespace = open_of_process(holder, "ns/user", O_RDONLY);
    struct attributes attributes = {.set = ATTRIBUTE_IDMAP, .user_namespace = (uint64_t)namespace};
    bool ok = write_all(users, arguments[1], strlen(arguments[1])) &&
              write_all(groups, arguments[2], strlen(arguments[2])) && set_attributes(slot_get(arguments[0]), attributes);
    int cause = errno;
    close_fd(&users);
    close_fd(&groups);
    close_fd(&namespace);
    if (kill(holder, SIGKILL) < 0 || waitpid(holder, NULL, 0) < 0) return false;
    return ok || fail_with(cause);
}

/* idmap SLOT: maps the host's root to the sandbox's root in this tree. */
static bool map_tree(char **arguments) {
    struct attributes attributes = {.set = ATTRIBUTE_IDMAP, .user_namespace = (uint64_t)sandbox.user_namespace};
    return set_attributes(slot_get(arguments[0]), attributes);
}

static bool set_option(int context, const char *option) {
    char *key = duplicate(option);
    char *value = key;
    strsep(&value, "=");
    bool ok = syscall(CALL_FSCONFIG, context, value ? SET_STRING : SET_FLAG, key, value, 0) == 0;
    free(key);
    return ok;
}

/* filesystem SLOT TYPE ATTRIBUTES [OPTION...]: makes a detached mount. A device must be the first option, as
 * source=PATH. */
static bool make_filesystem(char **arguments) {
    int context = (int)syscall(CALL_FSOPEN, arguments[1], CLOSE_ON_EXEC);
    bool has_source = arguments[3] && !strncmp(arguments[3], "source=", 7);
    bool ok =
        context >= 0 && (has_source || syscall(CALL_FSCONFIG, context, SET_STRING, "source", arguments[1], 0) == 0);
    for (char **option = arguments + 3; ok && *option; option++) ok = set_option(context, *option);
    ok = ok && syscall(CALL_FSCONFIG, context, CREATE, NULL, NULL, 0) == 0 &&
         slot_set(arguments[0], (int)syscall(CALL_FSMOUNT, context, CLOSE_ON_EXEC, strtoul(arguments[2], NULL, 10)));
    close_fd(&context);
    return ok;
}

static bool move_tree(int tree, const char *path) {
    return syscall(CALL_MOVE_MOUNT, tree, "", AT_FDCWD, path, FROM_EMPTY_PATH | TO_FOLLOW_LINKS) == 0;
}

/* attach SLOT PATH: attaches a mount, and makes the mount point if it is missing. */
static bool attach_tree(char **arguments) {
    int tree = slot_get(arguments[0]);
    const char *path = arguments[1];
    struct stat status;
    if (fstat(tree, &status) < 0) return false;
    bool there = access(path, F_OK) == 0 ||
                 (S_ISDIR(status.st_mode) ? make_folders(path, 0755)
                                          : make_parents(path) && mknod(path, S_IFREG | 0644, 0) == 0);
    bool ok = there && move_tree(tree, path);
    slot_close(arguments[0]);
    return ok;
}

/* cover PATH SOURCE ATTRIBUTES: binds SOURCE over PATH, if there is such a path. */
static bool cover_path(char **arguments) {
    if (access(arguments[0], F_OK) < 0 && errno == ENOENT) return true;
    return clone_tree((char *[]){"cover", arguments[1], arguments[2], "recursive", NULL}) &&
           attach_tree((char *[]){"cover", arguments[0], NULL});
}

/* mask PATH: covers a file with /dev/null, or a folder with an empty one, if there is such a path. */
static bool mask_path(char **arguments) {
    struct stat status;
    if (stat(arguments[0], &status) < 0) return errno == ENOENT || errno == ENOTDIR;
    char *read_only = "1";
    bool made = S_ISDIR(status.st_mode) ? make_filesystem((char *[]){"mask", "tmpfs", read_only, "mode=555", NULL})
                                        : clone_tree((char *[]){"mask", "/dev/null", read_only, NULL});
    return made && attach_tree((char *[]){"mask", arguments[0], NULL});
}

/* mask-each FOLDER NAME: masks NAME in each of the folders in FOLDER. */
static bool mask_each(char **arguments) {
    DIR *listing = opendir(arguments[0]);
    if (!listing) return errno == ENOENT;
    bool ok = true;
    for (struct dirent *entry; ok && (entry = readdir(listing));) {
        char path[PATH_MAX];
        if (entry->d_type != DT_DIR || is_dot_or_dot_dot(entry->d_name)) continue;
        snprintf(path, sizeof path, "%s/%s/%s", arguments[0], entry->d_name, arguments[1]);
        ok = mask_path((char *[]){path, NULL});
    }
    closedir(listing);
    return ok;
}

/* public PATH EMPTY_FOLDER: covers an ID-mapped tree with a view of it in which only what everyone may read can be
 * read, even by root. An overlay reaches its layers with the rights of whoever made it, so a user who owns nothing
 * makes this one. A tree that could not be ID-mapped needs no such view, since root has no power over its files. */
static bool show_only_public(char **arguments) {
    char layers[256];
    struct stat status;
    if (stat(arguments[0], &status) < 0) return false;
    if (status.st_uid == UNMAPPED_ID) return true;
    snprintf(layers, sizeof layers, "lowerdir=%s:%s", arguments[0], arguments[1]);
    gid_t group = (gid_t)setfsgid(UNUSED_ID);
    uid_t user = (uid_t)setfsuid(UNUSED_ID);
    bool made = make_filesystem((char *[]){"public", "overlay", "0", layers, "userxattr", NULL});
    /* These calls report no errors, but return the ID that held before. */
    if (setfsuid(user) != UNUSED_ID || setfsgid(group) != UNUSED_ID) return fail_with(EPERM);
    return made && attach_tree((char *[]){"public", arguments[0], NULL});
}

/* pivot PATH: makes that mount the root, and detaches every other. */
static bool pivot(char **arguments) {
    return chdir(arguments[0]) == 0 && syscall(SYS_pivot_root, ".", ".") == 0 &&
           syscall(SYS_umount2, ".", UNMOUNT_LAZILY) == 0 && chdir("/") == 0;
}

const struct verb mount_verbs[] = {
    {"private", 0, make_private},
    {"tree", 3, clone_tree},
    {"tree-with-no-link", 3, clone_tree_with_no_link},
    {"read-only", 1, make_read_only},
    {"idmap", 1, map_tree},
    {"idmap-only", 3, map_tree_only},
    {"filesystem", 3, make_filesystem},
    {"attach", 2, attach_tree},
    {"cover", 3, cover_path},
    {"mask", 1, mask_path},
    {"mask-each", 2, mask_each},
    {"public", 2, show_only_public},
    {"pivot", 1, pivot},
    {NULL, 0, NULL},
};
