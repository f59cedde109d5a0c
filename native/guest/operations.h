/* Declares the operations that the server can ask for. docs/protocol.md lists each one's fields. */
#ifndef SANDYARD_OPERATIONS_H
#define SANDYARD_OPERATIONS_H

#include "channel.h"

/* Opens the operation that the request names. */
channel_opener open_operation;

/* These are in process_operations.c. They run in the guest's own loop, so they work when nothing can fork. */
channel_opener open_start, open_wait, open_output, open_stdin, open_signal, open_resize;

/* These run in a worker, which has become the user and entered the working folder. */
typedef void file_operation(struct reader *request);
file_operation put_tree, get_tree, stat_path, list_folder, find_names, make_path, move_path, remove_path, watch_folder;
file_operation report_space, report_xattrs, set_xattr, set_times, set_access, chown_folder, report_load;

void open_worker(struct channel *channel, struct reader *request, file_operation *operation);

#endif
