#include "pause.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "../common/descendants.h"
#include "../common/system.h"
#include "loop.h"
#include "process.h"

/* A process that waits in the kernel, as after vfork, never shows as stopped. It runs no code either. */
enum { IN_ORDER_MS = 500, TIMEOUT_MS = 2000 };

static enum { RUNNING, PAUSING, PAUSED } phase;
static bool pause_requested;         /* The server asked for a pause that lasts until it asks to resume. */
static size_t holds;                 /* This counts the pauses that last as long as their channel. */
static int64_t began, paused_before; /* `paused_before` is the length of all earlier pauses. */
static pid_t *stopped_pids;          /* The guest stopped these, and resumes only these. */
static size_t stopped_count;

bool pause_is_active(void) { return phase != RUNNING; }

int64_t pause_clock_ms(void) { return (pause_is_active() ? began : clock_ms(CLOCK_MONOTONIC)) - paused_before; }

static bool was_stopped_here(pid_t pid) {
    for (size_t i = 0; i < stopped_count; i++)
        if (stopped_pids[i] == pid) return true;
    return false;
}

static bool is_stopped(char state) { return state == 'T' || state == 't'; }

/* Stops more processes, and returns whether any still runs. Parents stop first and resume last, so a shell never sees
 * its job stop. */
static bool stop_more(bool in_order) {
    struct descendant *all;
    size_t count = process_tree_list((struct process_tree){.subreaper = getpid()}, &all);
    bool running = processes_starting();
    for (size_t i = 0; i < count; i++) {
        const struct descendant *one = &all[i];
        if (is_stopped(one->state) || process_is_subreaper(one->pid)) continue;
        running |= one->state != 'Z'; /* A zombie may still have threads. */
        bool unseen = one->parent == getpid() || process_is_subreaper(one->parent) || is_stopped(one->parent_state);
        if ((in_order && !unseen) || kill(one->pid, SIGSTOP) < 0 || was_stopped_here(one->pid)) continue;
        stopped_pids = reallocate(stopped_pids, (stopped_count + 1) * sizeof *stopped_pids);
        stopped_pids[stopped_count++] = one->pid;
    }
    free(all);
    return running;
}

static void resume(void) {
    struct descendant *all;
    for (size_t i = process_tree_list((struct process_tree){.subreaper = getpid()}, &all); i-- > 0;)
        if (was_stopped_here(all[i].pid)) kill(all[i].pid, SIGCONT);
    free(all);
    stopped_count = 0;
    if (pause_is_active()) paused_before += clock_ms(CLOCK_MONOTONIC) - began;
    phase = RUNNING;
    loop_wake_within(0);
}

void pause_turn(void) {
    if (phase != PAUSING) return;
    int64_t waited = clock_ms(CLOCK_MONOTONIC) - began;
    if (stop_more(waited < IN_ORDER_MS) && waited < TIMEOUT_MS) loop_wake_within(1);
    else phase = PAUSED;
}

static bool advance_pause(struct channel *channel) {
    if (phase != PAUSING) channel_send(channel, FRAME_DONE, NULL, 0);
    return false;
}

static bool advance_hold(struct channel *channel) {
    if (phase != PAUSING && !channel->flag) channel_send(channel, FRAME_DATA, "h", 1);
    channel->flag = phase != PAUSING;
    return false;
}

static void update_phase(void) {
    if (!pause_requested && !holds) {
        resume();
    } else if (phase == RUNNING) {
        phase = PAUSING;
        began = clock_ms(CLOCK_MONOTONIC);
        loop_wake_within(0);
    }
}

static void end_hold(struct channel *channel) {
    (void)channel;
    holds--;
    update_phase();
}

/* A hold is a pause that ends with its channel, and so with a server that dies. */
void open_pause(struct channel *channel, struct reader *request) {
    enum { RESUME, PAUSE, HOLD } wanted = take_u8(request);
    channel->advance = wanted == HOLD ? advance_hold : advance_pause;
    if (request->bad || wanted > HOLD) {
        channel_fail(channel, SUBJECT_REQUEST, EINVAL);
        return;
    }
    if (wanted == HOLD) {
        holds++;
        channel->release = end_hold;
    } else {
        pause_requested = wanted == PAUSE;
    }
    update_phase();
}

bool refuse_if_paused(struct channel *channel) {
    if (phase != RUNNING) channel_fail(channel, SUBJECT_RESOURCES, EBUSY);
    return phase != RUNNING;
}
