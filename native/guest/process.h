/* The record of each command: its state, its pipes and its log. Records last as long as the guest,
 * which is how it starts each process ID at most once. */
#ifndef SANDYARD_PROCESS_H
#define SANDYARD_PROCESS_H

#include "log.h"
#include "protocol.h"
#include "spawn.h"
#include "wire.h"

enum { MAX_PROCESS_ID = 63 };

/* What is needed only while the command or one of its descendants lives. */
struct activity {
    struct process *next;
    pid_t keeper;
    int start, input, output[2];
    struct buffer pending_input;
    bool close_input; /* once `pending_input` is written */
    bool terminal, cannot_run, reaped;
    int wait_status;
    int64_t peak_kib, reaped_at;
    enum status killed_as; /* STATUS_RUNNING until we kill it */
    int64_t deadline, next_kill, give_up_killing;
    uint64_t oom_kills_before;
};

struct process {
    struct process *next_in_bucket;
    struct activity *activity;
    struct log log;
    pid_t pid;
    bool started;
    enum status status;
    int code; /* the exit code or the signal */
    enum subject refused_subject;
    int refused_error; /* not 0 if the command never ran; its ID is then free again */
    int64_t started_at, ended_at;
    uint64_t input_size;      /* all that its stdin has been given */
    const void *input_writer; /* the channel whose turn it is */
    char id[];
};

struct start_request {
    const char *id;
    struct command command;
    uint64_t timeout_ms, max_output;
    const uint8_t *input;
    size_t input_size;
    bool keep_input_open;
};

/* `oom_counter` is a cgroup file with an `oom_kill` line, or -1. */
bool processes_setup(int oom_counter);
void processes_turn(void);

struct process *process_find(const char *id);

/* Returns NULL with errno set if there is no room for it. */
struct process *process_start(const struct start_request *request);

/* Closes its stdin or, on a terminal, types Ctrl-D. */
void process_end_input(struct activity *activity);

/* Whether some keeper has yet to fork its command. */
bool processes_starting(void);
bool process_is_keeper(pid_t pid);

void process_signal(struct process *process, int number);
void process_kill(struct process *process, enum status as);

/* Whether a kill is still under way. */
bool process_is_dying(const struct process *process);

#endif
