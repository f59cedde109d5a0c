/* Supervises a sandbox until its deadline, a request to stop, or its own end.
 *
 * The control socket takes one line for each connection:
 *   extend MS   moves the deadline to that Unix time, if that is later; answers "alive DEADLINE"
 *   last MS     the same, for that long from now: another machine's clock may differ
 *   divert      runs the plan's REDIRECT phase; answers the same, or "failed ERRNO STEP"
 *   hub         answers with one byte and the descriptor of its stack's hub, if it has one
 *   stop        ends the sandbox; the connection closes when the launcher has exited
 */
#ifndef SANDYARD_SUPERVISE_H
#define SANDYARD_SUPERVISE_H

#include <stdint.h>

/* Returns why the sandbox has to end: "deadline", "stopped", "signal", "guest" or "error". */
const char *supervise(int control, int signals, int64_t deadline);

/* Gives the guest a moment to write down the results that no server has recorded. */
void terminate_guest(void);

#endif
