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
enum { IN_ORDER_MS = 500, PATIENCE_MS = 2000 };

static enum { RUNNING, PAUSING, PAUSED } phase;
static bool asked;   /* for a pause that lasts until it is called off */
static size_t holds; /* pauses that last as long as their channel */
static int64_t began;
static pid_t *ours; /* those that we stopped; the others stay stopped afterwards */
static size_t our_count;

static bool is_ours(pid_t pid) {
    for (size_t i = 0; i < our_count; i++)
        if (ours[i] == pid) return true;
    return false;
}

static bool is_stopped(char state) { return state == 'T' || state == 't'; }

/* Parents stop first and go on last, so a shell never sees its job stop. Returns whether any still runs. */
static bool stop_more(bool in_order) {
    struct relative *all;
    size_t count = family_list((struct family){getpid(), 0}, &all);
    bool running = processes_starting();
    for (size_t i = 0; i < count; i++) {
        const struct relative *one = &all[i];
        if (is_stopped(one->state) || process_is_keeper(one->pid)) continue;
        running |= one->state != 'Z'; /* a zombie may still have threads */
        bool unseen = one->parent == getpid() || process_is_keeper(one->parent) || is_stopped(one->parent_state);
        if ((in_order && !unseen) || kill(one->pid, SIGSTOP) < 0 || is_ours(one->pid)) continue;
        ours = reallocate(ours, (our_count + 1) * sizeof *ours);
        ours[our_count++] = one->pid;
    }
    free(all);
    return running;
}

static void go_on(void) {
    struct relative *all;
    for (size_t i = family_list((struct family){getpid(), 0}, &all); i-- > 0;)
        if (is_ours(all[i].pid)) kill(all[i].pid, SIGCONT);
    free(all);
    our_count = 0;
    phase = RUNNING;
}

void pause_turn(void) {
    if (phase != PAUSING) return;
    int64_t waited = clock_ms(CLOCK_MONOTONIC) - began;
    if (stop_more(waited < IN_ORDER_MS) && waited < PATIENCE_MS) loop_wake_within(1);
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

static void follow_wishes(void) {
    if (!asked && !holds) go_on();
    else if (phase == RUNNING) phase = PAUSING, began = clock_ms(CLOCK_MONOTONIC), loop_wake_within(0);
}

static void end_hold(struct channel *channel) {
    (void)channel;
    holds--;
    follow_wishes();
}

/* A hold is a pause that ends with its channel, and so with a server that dies. */
void open_pause(struct channel *channel, struct reader *request) {
    enum { GO_ON, PAUSE, HOLD } wanted = take_u8(request);
    channel->advance = wanted == HOLD ? advance_hold : advance_pause;
    if (request->bad || wanted > HOLD) {
        channel_fail(channel, ABOUT_REQUEST, EINVAL);
        return;
    }
    if (wanted == HOLD) holds++, channel->release = end_hold;
    else asked = wanted == PAUSE;
    follow_wishes();
}

bool refuse_if_paused(struct channel *channel) {
    if (phase != RUNNING) channel_fail(channel, ABOUT_RESOURCES, EBUSY);
    return phase != RUNNING;
}
