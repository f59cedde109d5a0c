/* Opens and resizes pseudo-terminals. On failure, each function returns false with errno set. */
#ifndef SANDYARD_TERMINAL_H
#define SANDYARD_TERMINAL_H

#include <stdbool.h>
#include <stdint.h>

/* `size` has the rows in its low half, and the columns in its high half. The caller closes both ends, even after a
 * failure. */
bool terminal_open(uint32_t size, int *master, int *slave);
bool terminal_resize(int master, uint32_t size);

#endif
