/* Tells a command's output filter from what the command has left running in the background.
 *
 * After `exec > >(sort)`, the command's own process ends before its output has been written. Such a filter shows by its
 * stdin, a pipe that nobody writes to any more. A job in the background reads /dev/null or a pipe that is still open;
 * and if it reads a here-document or is the end of a pipeline, the shell has set it to ignore Ctrl-C.
 * Waiting for every holder of the command's pipes instead would hang on `server &`. */
#ifndef SANDYARD_FILTERS_H
#define SANDYARD_FILTERS_H

#include <stdbool.h>
#include <stdint.h>

#include "../common/descendants.h"
#include "log.h"

struct filter_wait {
    ino_t own_input; /* This is the inode of the command's own stdin pipe, which marks no filter, or 0. */
    bool found;      /* At the last check, the command's end was waiting for a filter. */
    uint64_t progress, input_left;
    int64_t quiet_ms, asleep_ms;
};

/* Returns whether to keep waiting for a command whose own process has exited. `elapsed_ms` is the time since the last
 * check. */
bool filters_are_running(struct filter_wait *wait, struct process_tree tree, pid_t session, const struct log *log,
                         int64_t elapsed_ms);

#endif
