#include "lifetime.h"

#include <errno.h>
#include <sys/timerfd.h>

#include "../common/system.h"
#include "loop.h"
#include "results.h"

/* This is wall-clock time, as in the launcher, so it advances while the engine's machine is suspended. */
static int64_t deadline;
static bool set_by_server;
static int timer = -1;

static int64_t from_now(uint64_t milliseconds) {
    return clock_ms(CLOCK_REALTIME) + (int64_t)MIN(milliseconds, 1ULL << 48);
}

static bool set_deadline(int64_t when) {
    deadline = when;
    struct itimerspec alarm = {.it_value = {when / 1000, when % 1000 * 1000000}};
    return timerfd_settime(timer, TFD_TIMER_ABSTIME, &alarm, NULL) == 0;
}

static void end_if_due(void) {
    if (deadline && clock_ms(CLOCK_REALTIME) >= deadline) results_save_and_exit(EXIT_DEADLINE);
}

bool lifetime_setup(uint64_t milliseconds) {
    timer = timerfd_create(CLOCK_REALTIME, TFD_CLOEXEC);
    return timer >= 0 && set_deadline(from_now(milliseconds));
}

void lifetime_turn(void) {
    end_if_due();
    loop_watch(timer, POLLIN, NULL, NULL);
}

void open_lifetime(struct channel *channel, struct reader *request) {
    int64_t wanted = from_now(take_u64(request));
    end_if_due();
    if (request->bad || !deadline || !set_deadline(set_by_server ? MAX(deadline, wanted) : wanted)) {
        channel_fail(channel, SUBJECT_REQUEST, EINVAL);
        return;
    }
    set_by_server = true;
    channel_send(channel, FRAME_DONE, NULL, 0);
}
