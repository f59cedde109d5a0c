/* Inspects and stops the sandbox's processes, for the watches on its disk and its memory. */
#ifndef SANDYARD_WORKLOAD_H
#define SANDYARD_WORKLOAD_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/types.h>

/* Returns whether the guest has any child. With none, nothing in the sandbox can grow. */
bool workload_exists(void);

/* Returns whether a process belongs to a command, and so is no subreaper or worker. */
bool workload_includes(pid_t pid);

/* Returns a number that changes whenever any of the guest's descendants runs. */
uint64_t workload_progress(void);

/* Sets the guest's file system IDs. Without CAP_SYS_PTRACE, only a process's own user may inspect it. */
void workload_set_fs_ids(uid_t uid, gid_t gid);

/* Opens /proc/PID/NAME as that process's user. Returns NULL if the process forbids that, or is gone. */
FILE *workload_open(pid_t pid, const char *name);

/* Finds the file system of a process's descriptor. */
bool workload_statfs(pid_t pid, int fd, struct statfs *system);

/* Adds up the bytes and inodes of the files that commands hold open and that have no name, each once, if `counts`
 * accepts their file system. Returns false if some process does not let us see its files. */
bool workload_add_deleted_files(bool counts(const struct statfs *), int64_t *bytes, int64_t *inodes);

/* Stops every command's processes until `workload_resume`. Those that were stopped already stay so. */
void workload_stop(void);
void workload_resume(void);

/* Sends SIGKILL to every command's processes, and returns how many were alive. */
size_t workload_kill(void);

/* Kills every command's processes before the guest exits. A guest that is not process 1 kills no other process. */
void workload_end(void);

#endif
