/* Keeps a sandbox from filling a disk that it shares with others and that has no quotas.
 *
 * The server needs a floor of free bytes and inodes. Above the floor lies a reserve. While the disk has more free than
 * both, a sandbox may write what it likes. Once it has less, each sandbox may grow by a share of what is left of the
 * reserve. One that grows by more is a hog: its commands are killed and its uploads refused, and its files stay.
 *
 * Each guest limits only its own sandbox, so this needs no server, and any number of hogs leave some of the reserve. */
#ifndef SANDYARD_DISK_WATCH_H
#define SANDYARD_DISK_WATCH_H

#include <stdbool.h>
#include <stdint.h>

#include "channel.h"

/* Takes one of the guest's arguments, and ignores those that are not about the disk. */
void disk_watch_option(const char *name, const char *value);
void disk_watch_setup(void);
void disk_watch_turn(void);

/* Returns whether a command may start, and sets errno if not. A hog may run commands, so that it can free its files,
 * until it has been killed three times. */
bool disk_admits_command(void);

/* These fail the channel if the sandbox is a hog, and return whether they did. The first is called before a file
 * operation that takes space, and the second before each piece of an upload. */
bool refuse_write_of_hog(struct channel *channel);
bool interrupt_write_of_hog(struct channel *channel);

/* Returns whether the sandbox may take that many bytes at once. */
bool disk_admits_bytes(uint64_t size);

#endif
