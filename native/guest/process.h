/* Keeps a record of each command, with its state, its pipes and its log. Records last as long as the guest, which is
 * how it starts each process ID at most once. */
#ifndef SANDYARD_PROCESS_H
#define SANDYARD_PROCESS_H

#include "filters.h"
#include "log.h"
#include "protocol.h"
#include "sha256.h"
#include "spawn.h"
#include "wire.h"

enum { MAX_PROCESS_ID = 63 };

/* This part of a record is needed only while the command or one of its descendants lives. */
struct activity {
    struct process *next;
    pid_t subreaper;
    int start, input, output[2];
    struct buffer pending_input;
    bool close_input; /* Stdin is closed once `pending_input` is written. */
    bool terminal, cannot_run, reaped;
    int wait_status;
    int64_t peak_kib;
    enum status killed_as; /* This is STATUS_RUNNING until the guest kills it. */
    bool subreaper_killed, orphans_checked, log_closed;
    int64_t began;    /* This is a time since the boot. */
    int64_t deadline; /* This and the next are times on `pause_clock_ms`. */
    int64_t drain_until;
    int64_t next_kill, kill_deadline;
    int64_t blocked_since; /* Its output has waited for an absent reader since then, unless this is 0. */
    struct filter_wait filter;
    struct sha256 input_hash;
    uint64_t oom_kills_before;
};

struct process {
    struct process *next_in_bucket, *previous;
    struct activity *activity;
    struct log log;
    pid_t pid;
    bool started;
    enum status status;
    int code; /* This is the exit code or the signal. */
    enum subject refused_subject;
    int refused_error; /* This is set if the command never ran. Its ID is then free again. */
    int64_t started_at, ended_at;
    int64_t reported_at; /* A server was then sent its end, with all its output written. */
    bool output_open;    /* Something can still write to its stdout or stderr. */
    uint8_t memory_kills; /* Those in the whole sandbox, between the end of the last command and its own. */
    bool input_streamed; /* Its stdin was kept open, and so is hashed. */
    bool input_ended;    /* The server has closed its stdin. */
    uint64_t input_size; /* This counts all bytes that its stdin was given. */
    uint8_t input_digest[SHA256_SIZE];
    const void *input_writer; /* Only this channel may write to its stdin now. */
    char id[];
};

struct start_request {
    const char *id;
    struct command command;
    uint64_t timeout_ms, max_output;
    const uint8_t *input;
    size_t input_size;
    bool keep_input_open, is_main;
};

/* `oom_counter` is a cgroup file with an `oom_kill` line, or -1. */
bool processes_setup(int oom_counter);
void processes_turn(void);
void processes_note_server_gone(void);

struct process *process_find(const char *id);
struct process *process_newest(void);

/* Appends a process's state in the protocol's encoding. */
void process_describe(const struct process *process, struct buffer *state);

/* Starts a command. Returns NULL with errno set if the sandbox lacks the resources. */
struct process *process_start(const struct start_request *request);

/* Returns whether some subreaper has yet to fork its command. */
bool processes_starting(void);
bool process_is_subreaper(pid_t pid);

void process_signal(struct process *process, int number);
/* Signals the command's own process, and none of its descendants. */
void process_signal_leader(struct process *process, int number);
void process_kill(struct process *process, enum status as);
void processes_kill_all(enum status as);

/* Returns whether a kill is still under way. */
bool process_is_dying(const struct process *process);

#endif
