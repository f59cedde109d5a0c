/* Signalling everything that a command started. */
#ifndef SANDYARD_DESCENDANTS_H
#define SANDYARD_DESCENDANTS_H

#include <stddef.h>
#include <sys/types.h>

/* The processes below `keeper`, and those in or below `session`. Either may be 0. */
struct family {
    pid_t keeper, session;
};

struct relative {
    pid_t pid, parent;
    char state, parent_state; /* as in /proc/PID/stat */
};

/* Parents come before their children. The caller frees the list. */
size_t family_list(struct family family, struct relative **relatives);

/* Returns how many living processes it found. */
size_t family_signal(struct family family, int number);

/* Stops them all before killing any, so that none can fork into the room that the others leave. */
size_t family_kill(struct family family);

#endif
