/* A depth-first walk in name order that follows no link below its root. For workers only. */
#ifndef SANDYARD_WALK_H
#define SANDYARD_WALK_H

#include <stdbool.h>
#include <sys/stat.h>

enum { MAX_DEPTH = 255 };

struct visit {
    int dir; /* `name` is relative to this */
    const char *name;
    const char *path; /* the root as given, then the names below it */
    unsigned depth;   /* 0 for the root */
    struct stat status;
};

/* Returns whether to go into the entry, if it is a folder. */
typedef bool visitor(const struct visit *visit, void *context);

/* What to do about entries that cannot be read. Those that are not passed over fail the worker. */
enum leniency { PASS_OVER_NONE, PASS_OVER_BELOW_ROOT, PASS_OVER_ALL };

void walk(const char *root, enum leniency leniency, visitor *visit, void *context);

/* 'f' for a file, 'd' for a folder, 'l' for a link, 'o' for anything else. */
char kind_of(mode_t mode);

#endif
