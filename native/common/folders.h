/* Makes and removes trees of folders. On failure, each function returns false with errno set. */
#ifndef SANDYARD_FOLDERS_H
#define SANDYARD_FOLDERS_H

#include <stdbool.h>
#include <sys/types.h>

/* This is set once the process has changed any file, so that a failure can say whether it had an effect. */
extern bool files_changed;

/* Makes a folder and its parents, like `mkdir -p`. */
bool make_folders(const char *path, mode_t mode);

/* Makes the folders above `path`. */
bool make_parents(const char *path);

/* Removes a tree, like `rm -r`. It follows no link, and needs only two descriptors at any depth. With `force`, it first
 * changes the mode of each folder that denies its owner access. */
bool remove_tree(const char *path, bool force);

#endif
