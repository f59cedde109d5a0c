/* Walks a tree depth first, in name order, and follows no link below the root. Only workers may use this. */
#ifndef SANDYARD_WALK_H
#define SANDYARD_WALK_H

#include <stdbool.h>
#include <sys/stat.h>

enum { MAX_DEPTH = 255 };

struct visit {
    int dir; /* `name` is relative to this folder. */
    const char *name;
    const char *path; /* This is the root as given, and then the names below it. */
    unsigned depth;   /* The root has depth 0. */
    struct stat status;
};

/* Returns whether to go into the entry, if it is a folder. */
typedef bool visitor(const struct visit *visit, void *context);

/* This says which unreadable entries are skipped. Any other fails the worker. */
enum skip_errors { SKIP_NONE, SKIP_BELOW_ROOT, SKIP_ALL };

void walk(const char *root, enum skip_errors skip_errors, visitor *visit, void *context);

/* Returns 'f' for a file, 'd' for a folder, 'l' for a link, and 'o' for anything else. */
char kind_of(mode_t mode);

#endif
