/* Pauses the workload with SIGSTOP. A freezer would need a cgroup, and would stop the guest and its deadline too. */
#ifndef SANDYARD_PAUSE_H
#define SANDYARD_PAUSE_H

#include "channel.h"

void pause_turn(void);
bool pause_is_active(void);

/* Returns monotonic time that stands still during a pause. */
int64_t pause_clock_ms(void);

void open_pause(struct channel *channel, struct reader *request);

/* While paused, fails the channel and returns true. */
bool refuse_if_paused(struct channel *channel);

#endif
