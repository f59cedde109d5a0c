/* Taking on a user from the sandbox's own /etc/passwd and /etc/group. */
#ifndef SANDYARD_USER_H
#define SANDYARD_USER_H

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

struct user {
    uid_t uid;
    gid_t gid;
    gid_t groups[64];
    size_t group_count;
    char name[256]; /* empty for a number that /etc/passwd does not list */
    char home[PATH_MAX];
};

/* `spec` is USER or USER:GROUP, each a name or a number; "" is whoever runs the guest.
 * Fails with ENOENT for a name that is not listed. */
bool user_find(const char *spec, struct user *user);

/* Fails with EINVAL if the sandbox has no such ID to give. */
bool user_become(const struct user *user);

#endif
