/* Enforces the deadline where there is no launcher outside to do so. The guest's exit ends the sandbox. */
#ifndef SANDYARD_LIFETIME_H
#define SANDYARD_LIFETIME_H

#include "channel.h"

/* Sets a first deadline, which holds until the server sends the real one. */
bool lifetime_setup(uint64_t milliseconds);
void lifetime_turn(void);
void open_lifetime(struct channel *channel, struct reader *request);

#endif
