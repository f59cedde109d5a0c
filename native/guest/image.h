/* Applies and reports an image's settings for its commands: their user, folder and variables. */
#ifndef SANDYARD_IMAGE_H
#define SANDYARD_IMAGE_H

#include "channel.h"

/* Makes the working folder for the image's user, and /tmp. Exits if it cannot. */
void image_make_folders(const char *workdir, const char *owner);

/* Reports the settings of an image that only the container runtime has read, and has started the guest with. It writes
 * three lines into a file: the user, whether /workspace holds anything, and the working folder. */
bool image_describe(const char *path);

/* Enables the PREPARE operation, which reveals the guest's environment to the server. */
void image_enable_prepare(void);
void open_prepare(struct channel *channel, struct reader *request);

#endif
