/* Sets up and ends the virtual machine. The microvm driver relies on the same paths. */
#ifndef SANDYARD_MACHINE_H
#define SANDYARD_MACHINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Does the set-up that is the same for every sandbox, so that a state that is saved afterwards serves any of them. */
void machine_prepare(void);

/* Takes the time as i64 nanoseconds and 32 random bytes, and runs the launcher, once. Returns a socket that is its
 * standard input and output, or -1. */
int start_sandbox(const uint8_t *request, size_t size);

bool sandbox_has_ended(void);

/* Syncs the disks, saves the launcher's and the guest's final messages on the disk `note`, and powers off. */
_Noreturn void machine_end(void);

/* Ends the machine, and says why. */
_Noreturn void die(const char *what);

#endif
