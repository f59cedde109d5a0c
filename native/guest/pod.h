/* What a pod does for itself, since nothing stands outside to do it. Each returns false with errno set. */
#ifndef SANDYARD_POD_H
#define SANDYARD_POD_H

#include <stdbool.h>

/* Takes every interface but the loopback down. */
bool pod_cut_off(void);

/* Fails unless they are down. Gives up the power to change that, for good, and ends when the node asks. */
bool pod_setup(void);

#endif
