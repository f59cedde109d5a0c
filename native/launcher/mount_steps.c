/* Steps that build the sandbox's file system. A mount is first made detached, in a slot, and attached
 * later: after `pivot`, so that no link in an image can lead a mount out of the new root. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/system.h"
#include "plan.h"

/* From the kernel's interface. Older C libraries lack these, and newer ones clash with <linux/mount.h>. */
enum { CALL_OPEN_TREE = 428, CALL_MOVE_MOUNT, CALL_FSOPEN, CALL_FSCONFIG, CALL_FSMOUNT, CALL_MOUNT_SETATTR = 442 };
enum { CLONE_TREE = 1, CLOSE_ON_EXEC = 1, RECURSIVE = 0x8000, FROM_EMPTY_PATH = 4, TO_FOLLOW_LINKS = 0x10 };
enum { SET_FLAG = 0, SET_STRING = 1, CREATE = 6, ATTRIBUTE_IDMAP = 0x100000 };
enum { PROPAGATE_PRIVATE = 1 << 18, PROPAGATE_RECURSIVELY = 1 << 14, UNMOUNT_LAZILY = 2 };

struct attributes {
    uint64_t set, clear, propagation, user_namespace;
};

static bool set_attributes(int tree, struct attributes attributes) {
    return syscall(CALL_MOUNT_SETATTR, tree, "", AT_EMPTY_PATH | RECURSIVE, &attributes, sizeof attributes) == 0;
}

/* private: nothing mounted from here on shows on the host. */
static bool make_private(char **arguments) {
    (void)arguments;
    return syscall(SYS_mount, NULL, "/", NULL, PROPAGATE_PRIVATE | PROPAGATE_RECURSIVELY, NULL) == 0;
}

/* tree SLOT PATH ATTRIBUTES [recursive]: a bind mount. */
static bool clone_tree(char **arguments) {
    int flags = CLONE_TREE | O_CLOEXEC | (arguments[3] ? RECURSIVE : 0);
    int tree = (int)syscall(CALL_OPEN_TREE, AT_FDCWD, arguments[1], flags);
    struct attributes attributes = {.set = strtoull(arguments[2], NULL, 10), .propagation = PROPAGATE_PRIVATE};
    if (tree >= 0 && !set_attributes(tree, attributes)) close_fd(&tree);
    return slot_set(arguments[0], tree);
}

/* idmap SLOT: the host's root is the sandbox's root in this tree. */
static bool map_tree(char **arguments) {
    struct attributes attributes = {.set = ATTRIBUTE_IDMAP, .user_namespace = (uint64_t)sandbox.user_namespace};
    return set_attributes(slot_get(arguments[0]), attributes);
}

static bool set_option(int context, const char *option) {
    char *key = duplicate(option), *value = key;
    strsep(&value, "=");
    bool ok = syscall(CALL_FSCONFIG, context, value ? SET_STRING : SET_FLAG, key, value, 0) == 0;
    free(key);
    return ok;
}

/* filesystem SLOT TYPE ATTRIBUTES [OPTION...]: a device is given as the first option, source=PATH. */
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

/* attach SLOT PATH: makes the mount point if it is missing. */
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

/* pivot PATH: makes that mount the root, and lets go of every other. */
static bool pivot(char **arguments) {
    return chdir(arguments[0]) == 0 && syscall(SYS_pivot_root, ".", ".") == 0 &&
           syscall(SYS_umount2, ".", UNMOUNT_LAZILY) == 0 && chdir("/") == 0;
}

const struct verb mount_verbs[] = {
    {"private", 0, make_private}, {"tree", 3, clone_tree},  {"idmap", 1, map_tree}, {"filesystem", 3, make_filesystem},
    {"attach", 2, attach_tree},   {"cover", 3, cover_path}, {"pivot", 1, pivot},    {NULL, 0, NULL},
};
