/* Gives a stack's volume its first files, as Docker does. */
#ifndef SANDYARD_FILLING_H
#define SANDYARD_FILLING_H

#include <stdbool.h>

/* Gives a volume that is empty the contents, owner and mode of the folder at `path`, if there is one. */
bool fill_if_empty(int volume, const char *path);

#endif
