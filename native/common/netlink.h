/* Sends the kernel netlink messages, such as those that the server compiles to redirect a sandbox's traffic. */
#ifndef SANDYARD_NETLINK_H
#define SANDYARD_NETLINK_H

#include <stdbool.h>
#include <stddef.h>

/* Sends messages that are given in hex. It is no error if what they create is there, or what they delete is not. */
bool netlink_send(const char *protocol, const char *hex);

/* Does the same for messages in memory. */
bool netlink_request(int protocol, const void *messages, size_t size);

/* Does the same on a socket that is open. */
bool netlink_exchange(int fd, const void *messages, size_t size);

#endif
