/* The sandbox's only way out. The guest tells the server of each look-up and each connection that was diverted to it,
 * and does as it is told. With no server there, nothing is answered and nothing is accepted. */
#ifndef SANDYARD_RELAY_H
#define SANDYARD_RELAY_H

#include "channel.h"

channel_opener open_relay, open_take;

/* Becomes the sandbox's name server, as far as that can be done. */
void relay_setup(void);
void relay_turn(void);

#endif
