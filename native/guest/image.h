/* What an image says of its commands: their user, folder and variables. */
#ifndef SANDYARD_IMAGE_H
#define SANDYARD_IMAGE_H

#include "channel.h"

/* Gives an image's user somewhere to write. Exits if it cannot. */
void image_furnish(const char *workdir, const char *owner);

/* For an image that only its runtime has read, and that started us as it says. Writes three lines into a file:
 * our user, whether /workspace holds anything, and our folder. */
bool image_describe(const char *path);

/* Makes FURNISH an operation, which gives our environment away. */
void image_await_settings(void);
void open_furnish(struct channel *channel, struct reader *request);

#endif
