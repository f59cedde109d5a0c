/* A socket in the sandbox, carried over a channel. An empty DATA frame is the socket's end of input. */
#ifndef SANDYARD_TUNNEL_H
#define SANDYARD_TUNNEL_H

#include "channel.h"

channel_opener open_dial;

/* The channel takes over `fd`, which must not block. */
void tunnel_begin(struct channel *channel, int fd);

/* Whether closing the socket resets it, so that its peer cannot take a cut for a proper end. */
void socket_set_abrupt(int fd, bool abrupt);

#endif
