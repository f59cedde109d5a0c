#include "operations.h"

#include <errno.h>
#include <stdlib.h>

#include "image.h"
#include "lifetime.h"
#include "link.h"
#include "pause.h"
#include "relay.h"
#include "tunnel.h"
#include "workload.h"

void open_operation(struct channel *channel, struct reader *request) {
    switch (take_u8(request)) {
    case OP_START: open_start(channel, request); break;
    case OP_WAIT: open_wait(channel, request); break;
    case OP_OUTPUT: open_output(channel, request); break;
    case OP_STDIN: open_stdin(channel, request); break;
    case OP_SIGNAL: open_signal(channel, request); break;
    case OP_SHUTDOWN: workload_end(); exit(0);
    case OP_LIFETIME: open_lifetime(channel, request); break;
    case OP_PAUSE: open_pause(channel, request); break;
    case OP_RESIZE: open_resize(channel, request); break;
    case OP_RELAY: open_relay(channel, request); break;
    case OP_TAKE: open_take(channel, request); break;
    case OP_DIAL: open_dial(channel, request); break;
    case OP_PREPARE: open_prepare(channel, request); break;
    case OP_PING: channel_send(channel, FRAME_DONE, NULL, 0); break;
    case OP_LINK: open_link(channel, request); break;
    case OP_PUT: open_worker(channel, request, put_tree); break;
    case OP_GET: open_worker(channel, request, get_tree); break;
    case OP_STAT: open_worker(channel, request, stat_path); break;
    case OP_LIST: open_worker(channel, request, list_folder); break;
    case OP_FIND: open_worker(channel, request, find_names); break;
    case OP_MKDIR: open_worker(channel, request, make_path); break;
    case OP_MOVE: open_worker(channel, request, move_path); break;
    case OP_REMOVE: open_worker(channel, request, remove_path); break;
    case OP_WATCH: open_worker(channel, request, watch_folder); break;
    case OP_SPACE: open_worker(channel, request, report_space); break;
    case OP_XATTRS: open_worker(channel, request, report_xattrs); break;
    case OP_SET_XATTR: open_worker(channel, request, set_xattr); break;
    case OP_SET_TIMES: open_worker(channel, request, set_times); break;
    case OP_SET_ACCESS: open_worker(channel, request, set_access); break;
    case OP_GIVE: open_worker(channel, request, chown_folder); break;
    case OP_LOAD: open_worker(channel, request, report_load); break;
    default: channel_fail(channel, SUBJECT_REQUEST, ENOSYS);
    }
}
