/* A plan is a list of steps, each a phase, a verb and its arguments. sandyard/backends/local/plan.py
 * writes it: for every step the number of words, then the words, each ended by a NUL; then "0". */
#ifndef SANDYARD_PLAN_H
#define SANDYARD_PLAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { MOST_PLAN_BYTES = 1 << 20 };

enum phase {
    FIRST = 'f',   /* in the launcher; if a step fails here, no other phase runs */
    BEFORE = 'b',  /* in the launcher, before there is a sandbox */
    OUTSIDE = 'o', /* in the launcher, while the sandbox's first process waits */
    INSIDE = 'i',  /* in that process; the last step runs the guest */
    DIVERT = 'd',  /* in a child of the launcher, whenever it is told to */
    AFTER = 'a',   /* in the launcher, once every process of the sandbox is gone */
};

/* A step gets its NULL-ended arguments, and returns false with errno set. */
typedef bool step(char **arguments);

struct verb {
    const char *name;
    size_t least_arguments;
    step *run;
};

extern const struct verb mount_verbs[], identity_verbs[], basic_verbs[], remote_verbs[], tree_verbs[];

/* What steps tell the launcher, and the launcher tells steps. */
extern struct sandbox {
    unsigned long namespaces;
    int64_t startup_ms, lifetime_ms;
    pid_t pid;
    bool kept;          /* its files stay, and the last phase goes no further */
    int report;         /* failures are written here */
    int user_namespace; /* the sandbox's, once it has a process */
} sandbox;

bool plan_read(int fd);

/* Reports the first step that fails and stops there, except AFTER, which does all that it can.
 * A verb that starts with '?' may fail. */
bool plan_run(enum phase phase);

void report_failure(const char *what);

/* Descriptors that steps pass to each other by name. */
bool slot_set(const char *name, int fd);
int slot_get(const char *name);
void slot_close(const char *name);
void slots_close_all_but(const char *kept);

#endif
