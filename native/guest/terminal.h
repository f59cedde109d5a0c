/* Pseudo-terminals. Both return false with errno set. */
#ifndef SANDYARD_TERMINAL_H
#define SANDYARD_TERMINAL_H

#include <stdbool.h>
#include <stdint.h>

/* `size` is rows in its low half, and columns in its high one. The caller closes both, even after a failure. */
bool terminal_open(uint32_t size, int *master, int *slave);
bool terminal_resize(int master, uint32_t size);

#endif
