/* Measures the free space on the host's disk, and how much of the disk this sandbox uses. */
#ifndef SANDYARD_DISK_USAGE_H
#define SANDYARD_DISK_USAGE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/statfs.h>

enum resource { BYTES, INODES, RESOURCES };

struct space {
    int64_t total[RESOURCES], free[RESOURCES]; /* A total is 0 if the file system sets no limit. */
};

struct usage {
    int64_t used[RESOURCES];
    bool complete; /* If this is false, the sandbox may hold more than the guest can see. */
};

/* Adds a folder that the sandbox can write to. The first one selects the disk. */
void disk_add_folder(int fd);

/* Names the file in the first folder that backs the sandbox's root file system. */
void disk_set_backing_file(const char *name);

/* Returns false if there is no disk to watch. */
bool disk_read_space(struct space *space);

/* Returns whether files on that file system take space on the disk. */
bool disk_holds(const struct statfs *system);

/* Adds up the folders, and the open files that have been deleted. That takes time in proportion to the number of files,
 * so if the disk loses more than `tolerated` meanwhile, the sandbox's commands are stopped for the rest of the walk. */
struct usage disk_measure(const int64_t tolerated[RESOURCES]);

#endif
