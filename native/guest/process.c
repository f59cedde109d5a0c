#include "process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/ttydefaults.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/descendants.h"
#include "../common/system.h"
#include "loop.h"
#include "terminal.h"

enum { BUCKETS = 1024, MOST_RECORDS = 1000000, KILL_INTERVAL_MS = 20, KILL_PATIENCE_MS = 10000 };
enum { LEAST_HOG_KIB = 8192 };

/* How long a child that holds the pipes, as in `exec > >(tee log)`, has to pass on the command's last words. */
enum { LAST_WORDS_MS = 100 };

static struct process *buckets[BUCKETS], *active;
static size_t record_count;
static int child_signals = -1, exits[2] = {-1, -1}, oom_counter = -1;
static int nothing = -1; /* opened before the workload can put a link in its place */
static uint64_t oom_kills_explained;
static bool orphans_stay; /* below their keeper; older versions of gVisor have no subreapers */

bool processes_setup(int counter) {
    sigset_t signals;
    oom_counter = counter;
    orphans_stay = prctl(PR_SET_CHILD_SUBREAPER, 1) == 0;
    return sigemptyset(&signals) == 0 && sigaddset(&signals, SIGCHLD) == 0 &&
           sigprocmask(SIG_SETMASK, &signals, NULL) == 0 &&
           (child_signals = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC)) >= 0 && pipe2(exits, O_CLOEXEC) == 0 &&
           set_nonblocking(exits[0]) && (nothing = open("/dev/null", O_RDONLY | O_CLOEXEC | O_NOCTTY)) >= 0;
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

static uint64_t oom_kills(void) {
    char text[512];
    ssize_t size = oom_counter < 0 ? -1 : pread(oom_counter, text, sizeof text - 1, 0);
    if (size < 0) return 0;
    text[size] = '\0';
    const char *line = strstr(text, "oom_kill ");
    return line ? strtoull(line + strlen("oom_kill "), NULL, 10) : 0;
}

/* Gives the command one end of a new pipe and the guest the other. */
static bool connect_pipe(int *theirs, int *ours, bool they_read) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0) return false;
    *theirs = ends[they_read ? 0 : 1];
    *ours = ends[they_read ? 1 : 0];
    return set_nonblocking(*ours);
}

static bool copy_fd(int *copy, int fd) { return (*copy = fcntl(fd, F_DUPFD_CLOEXEC, 0)) >= 0; }

static bool connect_streams(const struct start_request *request, int theirs[3], struct activity *activity) {
    if ((activity->terminal = request->command.terminal))
        return terminal_open(request->command.terminal, &activity->input, &theirs[0]) &&
               copy_fd(&activity->output[STDOUT], activity->input) && copy_fd(&theirs[1], theirs[0]) &&
               copy_fd(&theirs[2], theirs[0]);
    bool piped = request->keep_input_open || request->input_size > 0;
    return (piped ? connect_pipe(&theirs[0], &activity->input, true) : copy_fd(&theirs[0], nothing)) &&
           connect_pipe(&theirs[1], &activity->output[STDOUT], false) &&
           connect_pipe(&theirs[2], &activity->output[STDERR], false);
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
    if (record_count >= MOST_RECORDS) return errno = EDQUOT, NULL;
    struct activity *activity = allocate(sizeof *activity);
    *activity = (struct activity){.start = -1, .input = -1, .output = {-1, -1}, .oom_kills_before = oom_kills()};
    struct spawn_fds fds = {.stdio = {-1, -1, -1}, .start = -1, .exits = exits[1]};
    bool ok = connect_streams(request, fds.stdio, activity) && connect_pipe(&fds.start, &activity->start, false) &&
              (activity->keeper = spawn(&request->command, &fds)) > 0;
    for (size_t i = 0; i < COUNT(fds.stdio); i++) close_fd(&fds.stdio[i]);
    close_fd(&fds.start);
    if (!ok) return free_activity(activity), NULL;

    put_raw(&activity->pending_input, request->input, request->input_size);
    activity->close_input = !request->keep_input_open;
    if (request->timeout_ms > 0)
        activity->deadline = clock_ms(CLOCK_MONOTONIC) + (int64_t)LESSER(request->timeout_ms, 1ULL << 48);

    struct process *process = allocate(sizeof *process + strlen(request->id) + 1), **bucket = bucket_of(request->id);
    strcpy(process->id, request->id);
    log_open(&process->log, request->max_output);
    process->started_at = clock_ms(CLOCK_REALTIME);
    process->activity = activity;
    process->input_size = request->input_size;
    process->next_in_bucket = *bucket;
    *bucket = process;
    activity->next = active;
    active = process;
    record_count++;
    return process;
}

bool processes_starting(void) {
    for (struct process *process = active; process; process = process->activity->next)
        if (!process->pid && process->activity->start >= 0) return true;
    return false;
}

bool process_is_keeper(pid_t pid) {
    for (struct process *process = active; process; process = process->activity->next)
        if (process->activity->keeper == pid) return true;
    return false;
}

static struct family family_of(const struct process *process) {
    pid_t keeper = process->activity->keeper;
    return (struct family){keeper, keeper && orphans_stay ? 0 : process->pid};
}

void process_signal(struct process *process, int number) {
    if (process->activity) family_signal(family_of(process), number);
}

void process_kill(struct process *process, enum status as) {
    struct activity *activity = process->activity;
    if (!activity || process_is_dying(process)) return;
    if (activity->killed_as == STATUS_RUNNING && !activity->reaped) activity->killed_as = as;
    activity->next_kill = clock_ms(CLOCK_MONOTONIC);
    activity->give_up_killing = activity->next_kill + KILL_PATIENCE_MS;
    loop_wake_within(0);
}

bool process_is_dying(const struct process *process) { return process->activity && process->activity->next_kill; }

static void read_start_reports(void *context) {
    struct process *process = context;
    struct start_report report;
    while (process->activity->start >= 0) {
        ssize_t size = read(process->activity->start, &report, sizeof report);
        if (size < 0 && errno == EAGAIN) return;
        if (size != (ssize_t)sizeof report) {
            close_fd(&process->activity->start);
            if (!process->pid && !process->refused_error) /* the keeper was killed before it forked */
                process->refused_subject = ABOUT_RESOURCES, process->refused_error = EINTR;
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

/* Once the command has ended, its descendants' output is read and dropped, so they live on. */
static size_t read_output(struct process *process, enum stream stream, size_t most) {
    static uint8_t data[65536];
    int *fd = &process->activity->output[stream];
    ssize_t size = *fd < 0 ? 0 : read(*fd, data, LESSER(most, sizeof data));
    if (size < 0 && errno == EAGAIN) return 0;
    if (size <= 0) return close_fd(fd), 0;
    if (process->status == STATUS_RUNNING) log_append(&process->log, stream, data, (size_t)size);
    return (size_t)size;
}

static void read_stdout(void *process) { read_output(process, STDOUT, SIZE_MAX); }
static void read_stderr(void *process) { read_output(process, STDERR, SIZE_MAX); }

/* Takes what is in the pipe now. A descendant may go on writing for ever. */
static void drain(struct process *process, enum stream stream) {
    int fd = process->activity->output[stream], waiting = 0;
    if (fd < 0 || ioctl(fd, FIONREAD, &waiting) < 0) return;
    for (size_t left = (size_t)waiting, size = 1; left > 0 && size > 0; left -= size)
        size = read_output(process, stream, left);
}

void process_end_input(struct activity *activity) {
    activity->close_input = false;
    if (activity->terminal) put_u8(&activity->pending_input, CTRL('D')), loop_wake_within(0);
    else close_fd(&activity->input);
}

static void write_input(struct activity *activity) {
    struct buffer *pending = &activity->pending_input;
    if (activity->input >= 0 && buffer_size(pending) > 0) {
        ssize_t size = write(activity->input, buffer_bytes(pending), buffer_size(pending));
        if (size >= 0) buffer_consume(pending, (size_t)size);
        else if (errno != EAGAIN) close_fd(&activity->input);
    }
    if (activity->input < 0 || buffer_size(pending) == 0) buffer_free(pending);
    if (buffer_size(pending) > 0) loop_watch(activity->input, POLLOUT, NULL, NULL);
    else if (activity->close_input) process_end_input(activity);
}

/* The kernel counts its OOM kills for the whole sandbox. Each one explains one death. */
static bool claim_oom_kill(const struct activity *activity) {
    uint64_t accounted = GREATER(activity->oom_kills_before, oom_kills_explained);
    if (oom_kills() <= accounted) return false;
    oom_kills_explained = accounted + 1;
    return true;
}

static void finish(struct process *process) {
    struct activity *activity = process->activity;
    drain(process, STDOUT);
    drain(process, STDERR);
    log_close(&process->log);
    close_fd(&activity->input);
    process->ended_at = clock_ms(CLOCK_REALTIME);

    int status = activity->reaped ? activity->wait_status : SIGKILL;
    bool exited = WIFEXITED(status);
    process->code = exited ? WEXITSTATUS(status) : WTERMSIG(status);
    process->status = exited ? STATUS_EXITED : STATUS_SIGNALLED;
    bool killed = process->code == (exited ? 128 + SIGKILL : SIGKILL); /* a shell reports its child's death as 137 */
    /* A command that went on after its child was killed takes that kill too, or a later command would get it. */
    bool suspect = (killed && !exited) || activity->peak_kib >= LEAST_HOG_KIB;
    if (killed && activity->killed_as != STATUS_RUNNING) process->status = activity->killed_as;
    else if (suspect && claim_oom_kill(activity) && killed) process->status = STATUS_OUT_OF_MEMORY;
    if (killed && process->status != STATUS_EXITED) process->code = SIGKILL;
}

static void note_exit(struct activity *activity, int wait_status, int64_t peak_kib) {
    if (activity->reaped) return;
    activity->reaped = true;
    activity->reaped_at = clock_ms(CLOCK_MONOTONIC);
    activity->wait_status = wait_status;
    activity->peak_kib = peak_kib;
}

static void read_exit_reports(void *unused) {
    (void)unused;
    struct exit_report report;
    while (read(exits[0], &report, sizeof report) == (ssize_t)sizeof report)
        for (struct process *process = active; process; process = process->activity->next)
            if (process->activity->keeper == report.keeper)
                note_exit(process->activity, report.wait_status, report.peak_kib);
}

static void reap_children(void *unused) {
    struct signalfd_siginfo ignored;
    while (read(child_signals, &ignored, sizeof ignored) > 0) {}
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0;) {
        read_exit_reports(unused); /* a keeper's report comes before its own exit */
        for (struct process *process = active; process; process = process->activity->next) {
            struct activity *activity = process->activity;
            read_start_reports(process);
            if (pid == activity->keeper && WIFSTOPPED(status)) kill(pid, SIGCONT);
            else if (pid == activity->keeper) activity->keeper = 0;
            else if (pid == process->pid && !WIFSTOPPED(status)) note_exit(activity, status, 0);
        }
    }
}

static void go_on_killing(struct process *process, int64_t now) {
    struct activity *activity = process->activity;
    if (now >= activity->next_kill || (!activity->keeper && activity->reaped)) {
        bool survivors = family_kill(family_of(process)) > 0 || activity->keeper || !activity->reaped;
        activity->next_kill = survivors && now < activity->give_up_killing ? now + KILL_INTERVAL_MS : 0;
        /* A process that is stuck in the kernel has SIGKILL pending, and runs no more code. */
        if (!activity->next_kill) note_exit(activity, SIGKILL, 0);
    }
    if (activity->next_kill) loop_wake_within(activity->next_kill - now);
}

/* Returns whether anything of it is still alive. */
static bool advance(struct process *process) {
    struct activity *activity = process->activity;
    int64_t now = clock_ms(CLOCK_MONOTONIC);
    bool running = process->status == STATUS_RUNNING && !process->refused_error;
    if (running && activity->deadline && !activity->reaped) {
        if (now > activity->deadline) process_kill(process, STATUS_TIMED_OUT);
        else loop_wake_within(activity->deadline + 1 - now);
    }
    if (activity->next_kill) go_on_killing(process, now);
    if (activity->reaped) read_start_reports(process);
    bool piped = activity->output[STDOUT] >= 0 || activity->output[STDERR] >= 0;
    if (running && !process->refused_error && activity->reaped && !activity->next_kill) {
        if (piped && now < activity->reaped_at + LAST_WORDS_MS)
            loop_wake_within(activity->reaped_at + LAST_WORDS_MS - now);
        else finish(process);
    }

    bool ended = process->status != STATUS_RUNNING || process->refused_error;
    if (ended && !activity->keeper && !activity->next_kill && !piped) return false;
    write_input(activity);
    loop_watch(activity->start, POLLIN, read_start_reports, process);
    loop_watch(activity->output[STDOUT], POLLIN, read_stdout, process);
    loop_watch(activity->output[STDERR], POLLIN, read_stderr, process);
    return true;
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
    loop_watch(exits[0], POLLIN, read_exit_reports, NULL);
    loop_watch(child_signals, POLLIN, reap_children, NULL);
}
