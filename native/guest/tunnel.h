/* Carries a socket in the sandbox over a channel. An empty DATA frame is the socket's end of input. */
#ifndef SANDYARD_TUNNEL_H
#define SANDYARD_TUNNEL_H

#include "channel.h"

channel_opener open_dial;

/* The channel takes over `fd`, which must not block. */
void tunnel_begin(struct channel *channel, int fd);

/* Sets whether closing the socket resets it, so that its peer cannot mistake a broken stream for a complete one. */
void socket_reset_on_close(int fd, bool reset);

#endif
