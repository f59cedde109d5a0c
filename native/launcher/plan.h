/* A plan is a list of steps, each a phase, a verb and its arguments. The server writes, for every step, the number of
 * words and then the words, each ended by a NUL. The plan ends with "0". */
#ifndef SANDYARD_PLAN_H
#define SANDYARD_PLAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { MAX_PLAN_BYTES = 1 << 20, HUB_FD = 0 };

enum phase {
    FIRST = 'f',    /* It runs in the launcher. If a step fails here, no other phase runs. */
    BEFORE = 'b',   /* It runs in the launcher, before there is a sandbox. */
    OUTSIDE = 'o',  /* It runs in the launcher, while the sandbox's first process waits. */
    INSIDE = 'i',   /* It runs in that process, and its last step starts the guest. */
    REDIRECT = 'd', /* It runs in a child of the launcher, whenever the server asks. */
    AFTER = 'a',    /* It runs in the launcher, once every process of the sandbox is gone. */
};

/* A step gets its NULL-ended arguments, and returns false with errno set. */
typedef bool step(char **arguments);

struct verb {
    const char *name;
    size_t min_arguments;
    step *run;
};

extern const struct verb mount_verbs[], identity_verbs[], basic_verbs[], remote_verbs[], tree_verbs[], stack_verbs[];

/* The steps and the launcher share this state. */
extern struct sandbox {
    unsigned long namespaces;
    int64_t startup_ms, lifetime_ms;
    pid_t pid;
    bool kept;          /* Its files stay, and the last phase goes no further. */
    bool has_hub;       /* HUB_FD is the network namespace of its stack's bridges. */
    int report;         /* Failures are written here. */
    int user_namespace; /* This is set once the sandbox has a process. */
} sandbox;

bool plan_read(int fd);

/* Runs a phase's steps, and reports the first that fails and stops there. AFTER instead does all that it can. A verb
 * that starts with '?' may fail. */
bool plan_run(enum phase phase);

void report_failure(const char *what);

/* A slot holds a descriptor that steps pass to each other by name. */
bool slot_set(const char *name, int fd);
int slot_get(const char *name);
void slot_close(const char *name);
void slots_close_all_but(const char *kept);

#endif
