#include "process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/descendants.h"
#include "../common/system.h"
#include "console.h"
#include "disk_watch.h"
#include "loop.h"
#include "memory_watch.h"
#include "pause.h"
#include "results.h"
#include "streams.h"

enum { BUCKETS = 1024, MAX_RECORDS = 1000000, KILL_INTERVAL_MS = 20, KILL_TIMEOUT_MS = 10000 };
enum { MIN_OOM_SUSPECT_KIB = 8192 };

/* A command's end waits this long for a child that holds its pipes. A filter is checked at the same interval. */
enum { DRAIN_GRACE_MS = 100 };

static struct process *buckets[BUCKETS], *active, *newest;
static size_t record_count;
static int signals_fd = -1, exits[2] = {-1, -1}, oom_counter = -1;
static uint64_t oom_kills_explained, oom_kills_reported;
/* Orphans stay below their subreaper, except in older versions of gVisor, which have none. */
static bool has_subreapers;

bool processes_setup(int counter) {
    sigset_t signals;
    oom_counter = counter;
    /* Older versions of gVisor accept the setting from PID 1 alone, so it must be read back. */
    int is_subreaper = 0;
    has_subreapers =
        prctl(PR_SET_CHILD_SUBREAPER, 1) == 0 && prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper) == 0 && is_subreaper;
    if (sigemptyset(&signals) < 0 || sigaddset(&signals, SIGCHLD) < 0 || sigaddset(&signals, SIGTERM) < 0 ||
        sigprocmask(SIG_SETMASK, &signals, NULL) < 0)
        return false;
    signals_fd = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
    return signals_fd >= 0 && pipe2(exits, O_CLOEXEC) == 0 && set_nonblocking(exits[0]) && streams_setup();
}

static struct process **bucket_of(const char *id) {
    uint32_t hash = 0;
    while (*id) hash = hash * 31 + (uint8_t)*id++;
    return &buckets[hash % BUCKETS];
}

struct process *process_find(const char *id) {
    struct process *process = *bucket_of(id);
    while (process && (process->refused_error || strcmp(process->id, id) != 0)) process = process->next_in_bucket;
    return process;
}

struct process *process_newest(void) { return newest; }

void process_describe(const struct process *process, struct buffer *state) {
    put_u8(state, (uint8_t)process->status);
    put_u8(state, log_truncated(&process->log));
    put_u32(state, (uint32_t)process->code);
    put_u32(state, (uint32_t)process->pid);
    put_u64(state, process->log.counts[STDOUT]);
    put_u64(state, process->log.counts[STDERR]);
    put_u64(state, (uint64_t)process->started_at);
    put_u64(state, (uint64_t)process->ended_at);
    put_u8(state, process->output_open);
    put_u8(state, process->memory_kills);
    if (!process->input_streamed) return;
    put_u8(state, process->input_ended);
    put_u64(state, process->input_size);
    put_raw(state, process->input_digest, SHA256_SIZE);
}

static uint64_t oom_kills(void) {
    char text[512];
    ssize_t size = oom_counter < 0 ? -1 : pread(oom_counter, text, sizeof text - 1, 0);
    if (size < 0) return memory_watch_kills();
    text[size] = '\0';
    const char *line = strstr(text, "oom_kill ");
    return line ? strtoull(line + strlen("oom_kill "), NULL, 10) : 0;
}

static void free_activity(struct activity *activity) {
    close_fd(&activity->start);
    close_fd(&activity->input);
    close_fd(&activity->output[STDOUT]);
    close_fd(&activity->output[STDERR]);
    buffer_free(&activity->pending_input);
    free(activity);
}

struct process *process_start(const struct start_request *request) {
    if (record_count >= MAX_RECORDS) {
        errno = EDQUOT;
        return NULL;
    }
    if (!disk_admits_command()) return NULL;
    struct activity *activity = allocate(sizeof *activity);
    *activity = (struct activity){.start = -1, .input = -1, .output = {-1, -1}, .oom_kills_before = oom_kills()};
    activity->began = clock_ms(CLOCK_BOOTTIME);
    struct spawn_fds fds = {.stdio = {-1, -1, -1}, .start = -1, .exits = exits[1]};
    bool ok = streams_connect(request, fds.stdio, activity) && streams_pipe(&fds.start, &activity->start, false);
    if (ok) {
        activity->subreaper = spawn(&request->command, &fds);
        ok = activity->subreaper > 0;
    }
    for (size_t i = 0; i < COUNT(fds.stdio); i++) close_fd(&fds.stdio[i]);
    close_fd(&fds.start);
    if (!ok) {
        free_activity(activity);
        return NULL;
    }

    struct stat input;
    if (fstat(activity->input, &input) == 0) activity->filter.own_input = input.st_ino;
    sha256_start(&activity->input_hash);
    put_raw(&activity->pending_input, request->input, request->input_size);
    activity->close_input = !request->keep_input_open;
    if (request->timeout_ms > 0) activity->deadline = pause_clock_ms() + (int64_t)MIN(request->timeout_ms, 1ULL << 48);

    struct process *process = allocate(sizeof *process + strlen(request->id) + 1);
    struct process **bucket = bucket_of(request->id);
    strcpy(process->id, request->id);
    log_open(&process->log, request->max_output);
    process->started_at = clock_ms(CLOCK_REALTIME);
    process->activity = activity;
    process->output_open = true;
    process->input_streamed = request->keep_input_open && !activity->terminal;
    streams_note_input(process, request->input, request->input_size);
    process->previous = newest;
    newest = process;
    process->next_in_bucket = *bucket;
    *bucket = process;
    activity->next = active;
    active = process;
    record_count++;
    if (request->is_main) console_set_main(process);
    return process;
}

bool processes_starting(void) {
    for (struct process *process = active; process; process = process->activity->next)
        if (!process->pid && process->activity->start >= 0) return true;
    return false;
}

bool process_is_subreaper(pid_t pid) {
    for (struct process *process = active; process; process = process->activity->next)
        if (process->activity->subreaper == pid) return true;
    return false;
}

/* A command that kills its subreaper leaves its descendants to the guest, where nothing says whose they are. Those that
 * have left its session are taken to be its own, unless they are older than it is or in another command's session.
 * Where every command's orphans come to the guest, that would be too poor a guess. */
static bool is_orphan_of(const void *context, pid_t session, int64_t age_ms) {
    enum { CLOCK_SLACK_MS = 50 };
    const struct process *process = context;
    for (struct process *other = active; other; other = other->activity->next)
        if (other->pid == session) return false;
    return age_ms <= clock_ms(CLOCK_BOOTTIME) - process->activity->began + CLOCK_SLACK_MS;
}

static struct process_tree tree_of(const struct process *process) {
    pid_t subreaper = process->activity->subreaper;
    return (struct process_tree){.subreaper = subreaper,
                                 .session = subreaper && has_subreapers ? 0 : process->pid,
                                 .adopts = process->activity->subreaper_killed && has_subreapers ? is_orphan_of : NULL,
                                 .context = process};
}

void process_signal(struct process *process, int number) {
    if (process->activity) process_tree_signal(tree_of(process), number);
}

void process_signal_leader(struct process *process, int number) {
    if (process->activity && !process->activity->reaped && process->pid > 0) kill(process->pid, number);
}

void process_kill(struct process *process, enum status as) {
    struct activity *activity = process->activity;
    if (!activity || process_is_dying(process)) return;
    if (activity->killed_as == STATUS_RUNNING && (!activity->reaped || activity->filter.found))
        activity->killed_as = as;
    /* Its output is cut short, so its own exit status does not count. */
    if (activity->filter.found) activity->wait_status = SIGKILL;
    activity->next_kill = clock_ms(CLOCK_MONOTONIC);
    activity->kill_deadline = activity->next_kill + KILL_TIMEOUT_MS;
    loop_wake_within(0);
}

void processes_kill_all(enum status as) {
    for (struct process *process = active; process; process = process->activity->next) process_kill(process, as);
}

bool process_is_dying(const struct process *process) { return process->activity && process->activity->next_kill; }

static void record_exit(struct activity *activity, int wait_status, int64_t peak_kib) {
    if (activity->reaped) return;
    activity->reaped = true;
    activity->drain_until = pause_clock_ms() + DRAIN_GRACE_MS;
    activity->wait_status = wait_status;
    activity->peak_kib = peak_kib;
}

static void read_start_reports(void *context) {
    struct process *process = context;
    struct start_report report;
    while (process->activity->start >= 0) {
        ssize_t size = read(process->activity->start, &report, sizeof report);
        if (size < 0 && errno == EAGAIN) return;
        if (size != (ssize_t)sizeof report) {
            close_fd(&process->activity->start);
            if (!process->pid && !process->refused_error) { /* The subreaper was killed before it forked. */
                if (process->activity->killed_as != STATUS_RUNNING) {
                    record_exit(process->activity, SIGKILL, 0);
                } else {
                    process->refused_subject = SUBJECT_RESOURCES;
                    process->refused_error = EINTR;
                }
            }
            process->started = !process->refused_error && !process->activity->cannot_run;
        } else if (report.error) {
            process->refused_subject = (enum subject)report.subject;
            process->refused_error = report.error;
        } else if (!report.pid) {
            process->activity->cannot_run = true;
        } else {
            process->pid = report.pid;
        }
    }
}

/* The kernel counts its OOM kills for the whole sandbox. Each one explains one death. */
static bool claim_oom_kill(const struct activity *activity) {
    uint64_t accounted = MAX(activity->oom_kills_before, oom_kills_explained);
    if (oom_kills() <= accounted) return false;
    oom_kills_explained = accounted + 1;
    return true;
}

static void finish(struct process *process) {
    struct activity *activity = process->activity;
    streams_drain(process);
    console_drain(process);
    process->output_open = streams_are_open(activity);
    close_fd(&activity->input);
    process->ended_at = clock_ms(CLOCK_REALTIME);

    int status = activity->reaped ? activity->wait_status : SIGKILL;
    bool exited = WIFEXITED(status);
    process->code = exited ? WEXITSTATUS(status) : WTERMSIG(status);
    process->status = exited ? STATUS_EXITED : STATUS_SIGNALLED;
    /* A shell reports its child's death by SIGKILL as 137. */
    bool killed = process->code == (exited ? 128 + SIGKILL : SIGKILL);
    /* A command that outlived its killed child claims that OOM kill too, or a later command would be blamed for it. */
    bool suspect = (killed && !exited) || activity->peak_kib >= MIN_OOM_SUSPECT_KIB;
    if (killed && activity->killed_as != STATUS_RUNNING) process->status = activity->killed_as;
    else if (suspect && claim_oom_kill(activity) && killed) process->status = STATUS_OUT_OF_MEMORY;
    if (killed && process->status != STATUS_EXITED) process->code = SIGKILL;
    uint64_t kills = MAX(oom_kills(), oom_kills_reported);
    process->memory_kills = (uint8_t)MIN(kills - oom_kills_reported, UINT8_MAX);
    oom_kills_reported = kills;
}

static void read_exit_reports(void *unused) {
    (void)unused;
    struct exit_report report;
    while (read(exits[0], &report, sizeof report) == (ssize_t)sizeof report)
        for (struct process *process = active; process; process = process->activity->next)
            if (process->activity->subreaper == report.subreaper)
                record_exit(process->activity, report.wait_status, report.peak_kib);
}

/* Only the kernel can write SI_USER. A sender outside our PID namespace has no PID, and neither has our parent. */
static void read_signals(void) {
    for (struct signalfd_siginfo sent; read(signals_fd, &sent, sizeof sent) > 0;)
        if (sent.ssi_signo == SIGTERM && sent.ssi_code == SI_USER && (pid_t)sent.ssi_pid == getppid())
            results_save_and_exit(128 + SIGTERM);
}

static void reap_children(void *unused) {
    read_signals();
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
        read_exit_reports(unused); /* A subreaper's report comes before its own exit. */
        for (struct process *process = active; process; process = process->activity->next) {
            struct activity *activity = process->activity;
            read_start_reports(process);
            activity->orphans_checked = false;
            if (pid == activity->subreaper && WIFSTOPPED(status)) {
                kill(pid, SIGCONT);
            } else if (pid == activity->subreaper) {
                activity->subreaper = 0;
                activity->subreaper_killed = WIFSIGNALED(status);
            } else if (pid == process->pid && !WIFSTOPPED(status)) {
                record_exit(activity, status, 0);
            }
        }
    }
}

static void continue_killing(struct process *process, int64_t now) {
    struct activity *activity = process->activity;
    if (now >= activity->next_kill || (!activity->subreaper && activity->reaped)) {
        bool survivors = process_tree_kill(tree_of(process)) > 0 || activity->subreaper || !activity->reaped;
        activity->next_kill = survivors && now < activity->kill_deadline ? now + KILL_INTERVAL_MS : 0;
        /* A process that is stuck in the kernel has SIGKILL pending, and runs no more code. */
        if (!activity->next_kill) record_exit(activity, SIGKILL, 0);
    }
    if (activity->next_kill) loop_wake_within(activity->next_kill - now);
}

static bool awaits_output(struct process *process) {
    struct activity *activity = process->activity;
    int64_t now = pause_clock_ms();
    if (now >= activity->drain_until) {
        if (activity->killed_as != STATUS_RUNNING ||
            !filters_are_running(&activity->filter, tree_of(process), process->pid, &process->log, DRAIN_GRACE_MS))
            return false;
        activity->drain_until = now + DRAIN_GRACE_MS;
    }
    loop_wake_within(activity->drain_until - now);
    return true;
}

/* Kills a command at its timeout. Time in which the guest blocks the command for an absent reader does not count. Time
 * that a slow reader takes does count, as with a pipe. */
static void enforce_timeout(struct process *process) {
    struct activity *activity = process->activity;
    int64_t now = pause_clock_ms();
    if (activity->blocked_since) activity->deadline += now - activity->blocked_since;
    activity->blocked_since = log_awaits_absent_reader(&process->log) ? now : 0;
    if (now > activity->deadline) process_kill(process, STATUS_TIMED_OUT);
    else loop_wake_within(MAX(activity->deadline + 1 - now, pause_is_active() ? 1000 : 0));
}

/* Returns whether a command that lost its subreaper still has orphans. That changes only when the guest reaps one. */
static bool has_orphans(struct process *process) {
    struct activity *activity = process->activity;
    if (activity->subreaper_killed && !activity->orphans_checked)
        activity->subreaper_killed = process_tree_signal(tree_of(process), 0) > 0;
    activity->orphans_checked = true;
    return activity->subreaper_killed;
}

/* Advances a command, and returns whether anything of it is still alive. */
static bool advance(struct process *process) {
    struct activity *activity = process->activity;
    bool running = process->status == STATUS_RUNNING && !process->refused_error;
    bool has_room = log_flush(&process->log);
    if (running && activity->deadline && (!activity->reaped || activity->filter.found) && !activity->killed_as)
        enforce_timeout(process);
    if (activity->next_kill) continue_killing(process, clock_ms(CLOCK_MONOTONIC));
    if (activity->reaped) read_start_reports(process);
    process->output_open = streams_are_open(activity);
    if (running && !process->refused_error && activity->reaped && !activity->next_kill &&
        !(process->output_open && awaits_output(process))) {
        finish(process);
        has_room = log_flush(&process->log);
    }

    bool ended = process->status != STATUS_RUNNING || process->refused_error;
    if (ended && !process->output_open && has_room && !activity->log_closed) {
        log_close(&process->log);
        activity->log_closed = true;
    }
    if (activity->log_closed && !activity->subreaper && !activity->next_kill && !has_orphans(process)) return false;
    loop_watch(activity->start, POLLIN, read_start_reports, process);
    streams_watch(process, has_room);
    return true;
}

void processes_note_server_gone(void) {
    for (struct process *process = active; process; process = process->activity->next)
        log_note_server_gone(&process->log);
}

void processes_turn(void) {
    for (struct process **link = &active; *link;) {
        struct process *process = *link;
        if (advance(process)) {
            link = &process->activity->next;
            continue;
        }
        *link = process->activity->next;
        free_activity(process->activity);
        process->activity = NULL;
    }
    console_turn();
    loop_watch(exits[0], POLLIN, read_exit_reports, NULL);
    loop_watch(signals_fd, POLLIN, reap_children, NULL);
}
