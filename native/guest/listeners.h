/* Accepts the server's connections, in one of three ways. On failure, each function returns false with errno set. */
#ifndef SANDYARD_LISTENERS_H
#define SANDYARD_LISTENERS_H

#include <stdbool.h>

/* Accepts connections on a socket that the workload cannot reach. */
bool listeners_use_socket(int listener);

/* Uses the guest's own stdin and stdout as one connection. A pod must not do this, since its node logs them. */
bool listeners_use_stdio(void);

/* Accepts connections in a container. Each is the stdin and stdout of a helper that the engine starts inside, and that
 * passes them to the guest together with `key`. */
bool listeners_accept_joins(const char *key);

/* Runs as that helper, and returns when the guest is done with the connection. */
bool listeners_join(const char *key);

/* Returns whether a guest with this key accepts joins. */
bool listeners_reach(const char *key);

void listeners_turn(void);

#endif
