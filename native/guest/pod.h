/* Isolates a pod's network from the inside, since there is no launcher outside to do so. On failure, each function
 * returns false with errno set. */
#ifndef SANDYARD_POD_H
#define SANDYARD_POD_H

#include <stdbool.h>

/* Takes every interface but the loopback down, or deletes it where the kernel cannot do that. */
bool pod_isolate_network(void);

/* Fails unless those interfaces are down, and then permanently drops the capabilities that could bring them up. */
bool pod_setup(void);

/* Replaces what the node has put into /etc/hosts, which names an address that the pod no longer has. */
bool pod_write_hosts(const char *text);

#endif
