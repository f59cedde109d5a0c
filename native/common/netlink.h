/* Passes on netlink messages that sandyard/backends/diversion.py has compiled. */
#ifndef SANDYARD_NETLINK_H
#define SANDYARD_NETLINK_H

#include <stdbool.h>

/* What they would make may be there already. */
bool netlink_send(const char *protocol, const char *hex);

#endif
