/* Gives the main process's log what other processes write to /proc/1/fd/1 and /proc/1/fd/2, as cron jobs do in
 * containers. The guest's own descriptors are closed to them, so the launcher puts a folder of two pipes there. */
#ifndef SANDYARD_CONSOLE_H
#define SANDYARD_CONSOLE_H

#include "process.h"

/* Opens the pipes `1` and `2` in this folder. */
bool console_setup(const char *folder);

void console_set_main(struct process *process);

/* Moves what the pipes hold into the log of this process, if it is the main one. Call it as the process ends. */
void console_drain(const struct process *process);

void console_turn(void);

#endif
