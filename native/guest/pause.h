/* Pausing the workload with SIGSTOP. A freezer would need a cgroup, and would stop the guest and its deadline too. */
#ifndef SANDYARD_PAUSE_H
#define SANDYARD_PAUSE_H

#include "channel.h"

void pause_turn(void);
void open_pause(struct channel *channel, struct reader *request);

/* While paused, fails the channel and returns true. */
bool refuse_if_paused(struct channel *channel);

#endif
