/* Making and removing trees of folders. Both return false with errno set. */
#ifndef SANDYARD_FOLDERS_H
#define SANDYARD_FOLDERS_H

#include <stdbool.h>
#include <sys/types.h>

/* Set once this process has changed anything, so that a failure can say whether it left a trace. */
extern bool files_changed;

/* Like `mkdir -p`. */
bool make_folders(const char *path, mode_t mode);

/* Makes the folders above `path`. */
bool make_parents(const char *path);

/* Like `rm -r`: follows no link, and takes any depth with two descriptors. With `force`, folders
 * whose mode shuts their owner out are opened up first. */
bool remove_tree(const char *path, bool force);

#endif
