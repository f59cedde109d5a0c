/* Lists and signals all the processes that a command started. */
#ifndef SANDYARD_DESCENDANTS_H
#define SANDYARD_DESCENDANTS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* Selects the descendants of `subreaper`, and the processes in `session` with their descendants. Either may be 0. If
 * `adopts` is set, it decides for each of the caller's own children that is outside the caller's session. */
struct process_tree {
    pid_t subreaper, session;
    bool (*adopts)(const void *context, pid_t session, int64_t age_ms);
    const void *context;
};

struct descendant {
    pid_t pid, parent;
    char state, parent_state; /* These are the letters of /proc/PID/stat. */
};

/* Lists the processes, parents before their children, and returns their number. The caller frees the list. */
size_t process_tree_list(struct process_tree tree, struct descendant **descendants);

/* Signals every process, and returns how many were alive. */
size_t process_tree_signal(struct process_tree tree, int number);

/* Kills every process. It stops them all first, so that none can fork into the PIDs that the others free. */
size_t process_tree_kill(struct process_tree tree);

#endif
