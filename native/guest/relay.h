/* The relay is the sandbox's only way out. The guest reports each DNS look-up and each redirected connection to the
 * server, which decides what happens to it. With no server, no outside name resolves and no connection is accepted. */
#ifndef SANDYARD_RELAY_H
#define SANDYARD_RELAY_H

#include "channel.h"

channel_opener open_relay, open_take;

/* Makes the guest the sandbox's name server, if it can. */
void relay_setup(bool is_in_stack);
void relay_turn(void);

#endif
