/* The virtual machine's life. sandyard/backends/microvm/inside.py knows the same paths. */
#ifndef SANDYARD_MACHINE_H
#define SANDYARD_MACHINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Does all that is the same for every sandbox, so that a state that is saved afterwards serves any. */
void machine_prepare(void);

/* Takes the time as i64 nanoseconds and 32 random bytes, and runs the launcher, once. Returns a socket that is its
 * standard input and output, or -1. */
int start_sandbox(const uint8_t *order, size_t size);

bool sandbox_has_ended(void);

/* Writes the disks out, leaves the launcher's and the guest's last words on the disk `note`, and powers off. */
_Noreturn void machine_end(void);

/* Ends the machine, and says why. */
_Noreturn void die(const char *what);

#endif
