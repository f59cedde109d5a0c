/* The guest: process 1 of a sandbox. It runs commands, keeps their output and moves files.
 *
 *   sandyard-guest --listen FD [--logs FD] [--oom-counter FD]
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../common/system.h"
#include "loop.h"
#include "operations.h"
#include "process.h"

enum { MOST_CONNECTIONS = 64 };

static int listener = -1;

static _Noreturn void die(const char *what) {
    fprintf(stderr, "sandyard-guest: %s: %s\n", what, strerror(errno));
    exit(1);
}

static void open_operation(struct channel *channel, struct reader *request) {
    switch (take_u8(request)) {
    case OP_START: open_start(channel, request); break;
    case OP_WAIT: open_wait(channel, request); break;
    case OP_OUTPUT: open_output(channel, request); break;
    case OP_STDIN: open_stdin(channel, request); break;
    case OP_SIGNAL: open_signal(channel, request); break;
    case OP_SHUTDOWN: exit(0);
    case OP_PUT: open_worker(channel, request, put_tree); break;
    case OP_GET: open_worker(channel, request, get_tree); break;
    case OP_STAT: open_worker(channel, request, stat_path); break;
    case OP_LIST: open_worker(channel, request, list_folder); break;
    case OP_FIND: open_worker(channel, request, find_names); break;
    case OP_MKDIR: open_worker(channel, request, make_path); break;
    case OP_MOVE: open_worker(channel, request, move_path); break;
    case OP_REMOVE: open_worker(channel, request, remove_path); break;
    case OP_WATCH: open_worker(channel, request, watch_folder); break;
    default: channel_fail(channel, ABOUT_REQUEST, ENOSYS, "");
    }
}

static void accept_connection(void *unused) {
    (void)unused;
    int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0 && connections_count() < MOST_CONNECTIONS) connection_add(fd, fd);
    else close_fd(&fd);
}

static const char *new_boot_id(void) {
    static char text[33];
    uint8_t bytes[16];
    if (getrandom(bytes, sizeof bytes, 0) != (ssize_t)sizeof bytes) die("getrandom");
    for (size_t i = 0; i < sizeof bytes; i++) snprintf(text + 2 * i, 3, "%02x", bytes[i]);
    return text;
}

int main(int argc, char **argv) {
    /* Before anything else runs: this shuts other processes out of our memory and descriptors. */
    if (prctl(PR_SET_DUMPABLE, 0) < 0 || prctl(PR_SET_NAME, "sandyard-guest") < 0) die("prctl");
    int logs = -1, oom_counter = -1;
    for (int i = 1; i + 1 < argc; i += 2) {
        if (!strcmp(argv[i], "--listen")) listener = atoi(argv[i + 1]);
        if (!strcmp(argv[i], "--logs")) logs = atoi(argv[i + 1]);
        if (!strcmp(argv[i], "--oom-counter")) oom_counter = atoi(argv[i + 1]);
    }
    if (fcntl(listener, F_SETFL, O_NONBLOCK) < 0) die("--listen");
    /* Commands inherit these. The two that we ignore are reset for each. */
    for (int number = 1; number < NSIG; number++) signal(number, SIG_DFL);
    if (signal(SIGPIPE, SIG_IGN) == SIG_ERR || signal(SIGXFSZ, SIG_IGN) == SIG_ERR) die("signal");
    if (!processes_setup(oom_counter)) die("setting up");
    umask(022);
    logs_setup(logs);
    connections_setup(new_boot_id(), open_operation);

    for (;;) {
        processes_turn();
        connections_turn();
        loop_watch(listener, POLLIN, accept_connection, NULL);
        loop_wait();
    }
}
