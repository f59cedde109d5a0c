/* Finds users in the sandbox's own /etc/passwd and /etc/group, and switches to them. */
#ifndef SANDYARD_USER_H
#define SANDYARD_USER_H

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

enum { USER_TEXT_SIZE = 32 };

struct user {
    uid_t uid;
    gid_t gid;
    gid_t groups[64];
    size_t group_count;
    char name[256]; /* This is empty for a number that /etc/passwd does not list. */
    char home[PATH_MAX];
};

/* `spec` is USER or USER:GROUP, each a name or a number; "" is whoever runs the guest.
 * Fails with ENOENT for a name that is not listed. */
bool user_find(const char *spec, struct user *user);

/* Switches to a user. Fails with EINVAL if that ID is not mapped in the sandbox. */
bool user_become(const struct user *user);

/* From now on, a switch to the guest's own IDs keeps its groups, which a runtime can give beyond /etc/group. */
void user_keep_own_groups(void);

/* Writes the guest's own IDs as a `spec`. It names the group only if it must, so that the user gets all of its own. */
void user_name_own(char text[USER_TEXT_SIZE]);

#endif
