/* Connects a command's stdin, stdout and stderr to three pipes or to one terminal. */
#ifndef SANDYARD_STREAMS_H
#define SANDYARD_STREAMS_H

#include "process.h"

bool streams_setup(void);

/* Gives the command one end of a new pipe and the guest the other. */
bool streams_pipe(int *theirs, int *ours, bool they_read);
bool streams_connect(const struct start_request *request, int theirs[3], struct activity *activity);

/* Writes a command's pending input, and has the loop read its output while its log has room. */
void streams_watch(struct process *process, bool has_room);

/* Reads only the output that is in the pipes now, since a descendant may go on writing for ever. */
void streams_drain(struct process *process);

/* Returns whether something can still write to a command's stdout or stderr. */
bool streams_are_open(const struct activity *activity);

/* Counts and hashes the bytes that a command's stdin is given. */
void streams_note_input(struct process *process, const uint8_t *data, size_t size);

/* Closes a command's stdin or, on a terminal, types Ctrl-D. */
void streams_end_input(struct activity *activity);

#endif
