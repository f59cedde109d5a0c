#include "user.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../common/system.h"

static bool keeps_own_groups;

/* The C library's own look-ups load the image's NSS modules, which a static program cannot use. */
static FILE *open_table(const char *path) {
    struct stat status;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    FILE *table = fd >= 0 && fstat(fd, &status) == 0 && S_ISREG(status.st_mode) ? fdopen(fd, "r") : NULL;
    if (!table) close_fd(&fd);
    return table;
}

static bool next_row(FILE *table, char *fields[], size_t count) {
    static char line[16384];
    while (table && fgets(line, sizeof line, table)) {
        line[strcspn(line, "\r\n")] = '\0';
        char *rest = line;
        size_t found = 0;
        while (found < count && rest) fields[found++] = strsep(&rest, ":");
        if (found == count) return true;
    }
    return false;
}

static bool parse_id(const char *text, unsigned *id) {
    if (!*text || text[strspn(text, "0123456789")] || strlen(text) > 10) return false;
    unsigned long long value = strtoull(text, NULL, 10);
    if (value >= UINT_MAX) return false;
    *id = (unsigned)value;
    return true;
}

static bool find_account(const char *name, struct user *user) {
    unsigned wanted = geteuid();
    unsigned uid;
    unsigned gid;
    bool numeric = !*name || parse_id(name, &wanted);
    bool found = false;
    *user = (struct user){.uid = wanted, .home = "/"};
    FILE *table = open_table("/etc/passwd");
    char *row[6];
    while (!found && next_row(table, row, COUNT(row))) {
        if (!parse_id(row[2], &uid) || !parse_id(row[3], &gid)) continue;
        if (numeric ? uid != wanted : strcmp(row[0], name) != 0) continue;
        found = true;
        user->uid = uid;
        user->gid = gid;
        snprintf(user->name, sizeof user->name, "%s", row[0]);
        if (*row[5]) snprintf(user->home, sizeof user->home, "%s", row[5]);
    }
    if (table) fclose(table);
    if (!found && !strcmp(name, "root")) {
        user->uid = 0;
        return true;
    }
    if (!*name) user->gid = getegid();
    return found || numeric;
}

static bool is_member(char *members, const char *name) {
    while (members && *name)
        if (!strcmp(strsep(&members, ","), name)) return true;
    return false;
}

/* With a group named, that is the only one. Otherwise the user gets all that list it. */
static bool find_groups(const char *name, struct user *user) {
    unsigned gid;
    if (name && parse_id(name, &gid)) {
        user->gid = gid;
        return true;
    }
    bool found = !name;
    FILE *table = open_table("/etc/group");
    char *row[4];
    while (next_row(table, row, COUNT(row))) {
        if (!parse_id(row[2], &gid)) continue;
        if (!found && !strcmp(row[0], name)) {
            found = true;
            user->gid = gid;
        }
        if (!name && is_member(row[3], user->name) && user->group_count < COUNT(user->groups))
            user->groups[user->group_count++] = gid;
    }
    if (table) fclose(table);
    return found;
}

bool user_find(const char *spec, struct user *user) {
    char *copy = duplicate(spec);
    char *group = copy;
    char *name = strsep(&group, ":");
    bool found = find_account(name, user) && find_groups(group, user);
    free(copy);
    errno = ENOENT;
    return found;
}

void user_keep_own_groups(void) { keeps_own_groups = true; }

void user_name_own(char text[USER_TEXT_SIZE]) {
    struct user user;
    int length = sprintf(text, "%u", geteuid());
    if (!user_find(text, &user) || user.gid != getegid()) sprintf(text + length, ":%u", getegid());
}

bool user_become(const struct user *user) {
    if (keeps_own_groups && user->uid == geteuid() && user->gid == getegid()) return true;
    /* A namespace with a single ID forbids setgroups, and has no other group to be in. */
    if (setgroups(user->group_count, user->groups) < 0 && errno != EPERM) return false;
    return setresgid(user->gid, user->gid, user->gid) == 0 && setresuid(user->uid, user->uid, user->uid) == 0;
}
