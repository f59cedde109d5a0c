/* `fallocate` can take a whole disk in an instant, faster than any watch. So the kernel asks the guest about each call
 * that allocates, and one for more than the sandbox may take fails with ENOSPC.
 *
 * The guest's own loop must never make such a call, since it would wait for itself. */
#ifndef SANDYARD_PREALLOCATION_H
#define SANDYARD_PREALLOCATION_H

/* Installs the seccomp filter. It does nothing on a kernel without seccomp notifications. */
void preallocation_setup(void);
void preallocation_turn(void);

#endif
