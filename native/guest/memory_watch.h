/* Stands in for a memory cgroup where there is none. It adds up the sandbox's memory that cannot be reclaimed, and
 * above the limit kills the largest process. A sandbox can exceed its limit between two checks. */
#ifndef SANDYARD_MEMORY_WATCH_H
#define SANDYARD_MEMORY_WATCH_H

#include <stdint.h>

/* Takes one of the guest's arguments, and ignores those that are not about memory. */
void memory_watch_option(const char *name, const char *value);
void memory_watch_turn(void);

/* Returns how many processes the watch has killed. */
uint64_t memory_watch_kills(void);

#endif
