#include "console.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "loop.h"

static int pipes[2] = {-1, -1};
static struct process *main_process;

bool console_setup(const char *folder) {
    for (int stream = STDOUT; stream <= STDERR; stream++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%d", folder, stream + 1);
        /* The guest is a writer too, so that the pipe never reports its end. */
        pipes[stream] = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
        if (pipes[stream] < 0) return false;
    }
    return true;
}

void console_set_main(struct process *process) { main_process = process; }

static struct log *open_log(void) {
    bool is_open = main_process && (main_process->status == STATUS_RUNNING || main_process->output_open) &&
                   main_process->activity && !main_process->activity->log_closed;
    return is_open ? &main_process->log : NULL;
}

/* With no log to take them the bytes are dropped, so that their writer does not block. */
static void read_pipe(enum stream stream) {
    static uint8_t data[65536];
    ssize_t size = read(pipes[stream], data, sizeof data);
    if (size > 0 && open_log()) log_append(open_log(), stream, data, (size_t)size);
}

static void read_stdout(void *unused) {
    (void)unused;
    read_pipe(STDOUT);
}

static void read_stderr(void *unused) {
    (void)unused;
    read_pipe(STDERR);
}

void console_drain(const struct process *process) {
    if (process != main_process || pipes[STDOUT] < 0) return;
    read_pipe(STDOUT);
    read_pipe(STDERR);
}

void console_turn(void) {
    if (open_log() && open_log()->backlog) return;
    loop_watch(pipes[STDOUT], POLLIN, read_stdout, NULL);
    loop_watch(pipes[STDERR], POLLIN, read_stderr, NULL);
}
