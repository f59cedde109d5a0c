/* The deadline, where no launcher stands outside to enforce it. The guest's exit ends the sandbox. */
#ifndef SANDYARD_LIFETIME_H
#define SANDYARD_LIFETIME_H

#include "channel.h"

/* Holds until the server states the real one. */
bool lifetime_setup(uint64_t milliseconds);
void lifetime_turn(void);
void open_lifetime(struct channel *channel, struct reader *request);

#endif
