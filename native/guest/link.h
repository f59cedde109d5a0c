/* Carries the Ethernet frames of a network interface to the server and back, where services have no path between
 * them but that. */
#ifndef SANDYARD_LINK_H
#define SANDYARD_LINK_H

#include "channel.h"

channel_opener open_link;

#endif
