#include "streams.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/ttydefaults.h>
#include <unistd.h>

#include "../common/system.h"
#include "loop.h"
#include "terminal.h"

static int dev_null = -1; /* This is opened before the workload can put a link in its place. */

bool streams_setup(void) {
    dev_null = open("/dev/null", O_RDONLY | O_CLOEXEC | O_NOCTTY);
    return dev_null >= 0;
}

bool streams_pipe(int *theirs, int *ours, bool they_read) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0) return false;
    *theirs = ends[they_read ? 0 : 1];
    *ours = ends[they_read ? 1 : 0];
    return set_nonblocking(*ours);
}

static bool copy_fd(int *copy, int fd) {
    *copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    return *copy >= 0;
}

bool streams_connect(const struct start_request *request, int theirs[3], struct activity *activity) {
    activity->terminal = request->command.terminal != 0;
    if (activity->terminal)
        return terminal_open(request->command.terminal, &activity->input, &theirs[0]) &&
               copy_fd(&activity->output[STDOUT], activity->input) && copy_fd(&theirs[1], theirs[0]) &&
               copy_fd(&theirs[2], theirs[0]);
    bool piped = request->keep_input_open || request->input_size > 0;
    return (piped ? streams_pipe(&theirs[0], &activity->input, true) : copy_fd(&theirs[0], dev_null)) &&
           streams_pipe(&theirs[1], &activity->output[STDOUT], false) &&
           streams_pipe(&theirs[2], &activity->output[STDERR], false);
}

void streams_note_input(struct process *process, const uint8_t *data, size_t size) {
    process->input_size += size;
    if (!process->input_streamed) return;
    if (size > 0) sha256_add(&process->activity->input_hash, data, size);
    struct sha256 so_far = process->activity->input_hash;
    sha256_finish(&so_far, process->input_digest);
}

static size_t read_output(struct process *process, enum stream stream, size_t limit) {
    static uint8_t data[65536];
    int *fd = &process->activity->output[stream];
    ssize_t size = *fd < 0 ? 0 : read(*fd, data, MIN(limit, sizeof data));
    if (size < 0 && errno == EAGAIN) return 0;
    if (size <= 0) {
        close_fd(fd);
        return 0;
    }
    log_append(&process->log, stream, data, (size_t)size);
    return (size_t)size;
}

static void read_stdout(void *process) { read_output(process, STDOUT, SIZE_MAX); }
static void read_stderr(void *process) { read_output(process, STDERR, SIZE_MAX); }

static void drain(struct process *process, enum stream stream) {
    int fd = process->activity->output[stream], waiting = 0;
    if (fd < 0 || ioctl(fd, FIONREAD, &waiting) < 0) return;
    for (size_t left = (size_t)waiting, size = 1; left > 0 && size > 0; left -= size)
        size = read_output(process, stream, left);
    struct pollfd rest = {.fd = process->activity->output[stream], .events = POLLIN};
    if (poll(&rest, 1, 0) > 0 && rest.revents == POLLHUP) close_fd(&process->activity->output[stream]);
}

void streams_drain(struct process *process) {
    drain(process, STDOUT);
    drain(process, STDERR);
}

bool streams_are_open(const struct activity *activity) {
    return activity->output[STDOUT] >= 0 || activity->output[STDERR] >= 0;
}

void streams_end_input(struct activity *activity) {
    activity->close_input = false;
    if (activity->terminal) {
        put_u8(&activity->pending_input, CTRL('D'));
        loop_wake_within(0);
    } else {
        close_fd(&activity->input);
    }
}

static void write_input(struct activity *activity) {
    struct buffer *pending = &activity->pending_input;
    if (activity->input >= 0 && buffer_size(pending) > 0) {
        ssize_t size = write(activity->input, buffer_bytes(pending), buffer_size(pending));
        if (size >= 0) buffer_consume(pending, (size_t)size);
        else if (errno != EAGAIN) close_fd(&activity->input);
    }
    if (activity->input < 0 || buffer_size(pending) == 0) buffer_free(pending);
    if (buffer_size(pending) > 0) loop_watch(activity->input, POLLOUT, NULL, NULL);
    else if (activity->close_input) streams_end_input(activity);
}

void streams_watch(struct process *process, bool has_room) {
    struct activity *activity = process->activity;
    write_input(activity);
    /* Even with no room, a pipe is read once its last writer has gone, since poll always reports that. */
    loop_watch(activity->output[STDOUT], has_room ? POLLIN : 0, read_stdout, process);
    loop_watch(activity->output[STDERR], has_room ? POLLIN : 0, read_stderr, process);
}
