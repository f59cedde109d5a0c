/* In an engine, a container of its own holds the network namespace in which a stack's bridges lie. */
#ifndef SANDYARD_HUB_H
#define SANDYARD_HUB_H

/* Returns once no service has been connected for two minutes. So the container ends by itself after its stack. */
void hub_wait(void);

#endif
