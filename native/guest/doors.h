/* The ways in which a server's connection reaches the guest. Each returns false with errno set. */
#ifndef SANDYARD_DOORS_H
#define SANDYARD_DOORS_H

#include <stdbool.h>

/* Any number of connections, on a socket that the workload cannot name. */
bool doors_listen(int listener);

/* One connection, on our own stdin and stdout. Not for a pod, whose node logs them. */
bool doors_use_streams(void);

/* For a container. Each connection is the stdin and stdout of a helper that the engine starts inside, and that
 * hands them over with `key`. */
bool doors_open_mailbox(const char *key);

/* The helper's part. Returns when the guest is done with the connection. */
bool doors_hand_over(const char *key);

void doors_turn(void);

#endif
