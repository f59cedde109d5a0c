/* Runs the event loop. On each turn, callers say what to wait for, and then the loop waits. Nothing carries over to the
 * next turn, so there is no registration to undo. A callback must not free a watched object. */
#ifndef SANDYARD_LOOP_H
#define SANDYARD_LOOP_H

#include <poll.h>
#include <stdint.h>

typedef void loop_callback(void *context);

/* A negative fd is ignored. With no callback, the event only ends the wait. */
void loop_watch(int fd, short events, loop_callback *callback, void *context);
void loop_wake_within(int64_t milliseconds);
void loop_wait(void);

#endif
