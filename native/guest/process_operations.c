#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/system.h"
#include "loop.h"
#include "operations.h"
#include "pause.h"
#include "process.h"
#include "streams.h"
#include "terminal.h"

/* A command that is over within this time wakes the server once, with its end. */
enum { START_REPORT_DELAY_MS = 4 };

static void send_state(struct channel *channel, enum frame_type type) {
    struct buffer state = {0};
    process_describe(channel->process, &state);
    channel_send(channel, type, buffer_bytes(&state), buffer_size(&state));
    buffer_free(&state);
}

/* Binds the channel to a process, or fails it. */
static bool attach(struct channel *channel, const struct reader *request, const char *id) {
    channel->process = process_find(id);
    if (request->bad) channel_fail(channel, SUBJECT_REQUEST, EINVAL);
    else if (!channel->process) channel_fail(channel, SUBJECT_PROCESS, ESRCH);
    return !channel->closed;
}

static bool fail_if_refused(struct channel *channel) {
    const struct process *process = channel->process;
    if (process->refused_error) channel_fail(channel, process->refused_subject, process->refused_error);
    return channel->closed;
}

/* The channel's `flag` says that the start has been reported. */
static bool advance_wait(struct channel *channel) {
    if (fail_if_refused(channel)) return false;
    if (channel->process->status != STATUS_RUNNING) {
        send_state(channel, FRAME_DONE);
        if (!channel->process->output_open) channel->process->reported_at = clock_ms(CLOCK_MONOTONIC);
    } else if (channel->process->started && !channel->flag) {
        int64_t age = clock_ms(CLOCK_REALTIME) - channel->process->started_at;
        channel->flag = age >= START_REPORT_DELAY_MS || age < 0;
        if (channel->flag) send_state(channel, FRAME_DATA);
        else loop_wake_within(START_REPORT_DELAY_MS - age);
    }
    return false;
}

void open_wait(struct channel *channel, struct reader *request) {
    if (attach(channel, request, take_text(request))) channel->advance = advance_wait;
}

static void find_or_start(struct channel *channel, const struct start_request *start) {
    channel->process = process_find(start->id);
    if (channel->process || refuse_if_paused(channel)) return;
    channel->process = process_start(start);
    if (!channel->process) channel_fail(channel, SUBJECT_RESOURCES, errno);
}

void open_start(struct channel *channel, struct reader *request) {
    struct start_request start = {0};
    start.id = take_text(request);
    start.command.shell = take_u8(request);
    start.command.argv = take_texts(request);
    start.command.env = take_texts(request);
    start.command.cwd = take_text(request);
    start.command.user = take_text(request);
    start.timeout_ms = take_u64(request);
    start.max_output = take_u64(request);
    start.command.terminal = take_u32(request);
    start.keep_input_open = take_u8(request);
    start.input = take_bytes(request, &start.input_size);
    start.is_main = request->left > 0 && take_u8(request);

    channel->advance = advance_wait;
    if (request->bad || !start.command.argv[0] || strlen(start.id) > MAX_PROCESS_ID)
        channel_fail(channel, SUBJECT_REQUEST, EINVAL);
    else find_or_start(channel, &start);
    free(start.command.argv);
    free(start.command.env);
}

static bool has_reached_its_end(const struct channel *channel) {
    const struct process *process = channel->process;
    enum follow follow = (enum follow)channel->position;
    return follow == FOLLOW_NOT ||
           (process->status != STATUS_RUNNING && (follow == FOLLOW_TO_END || !process->output_open));
}

/* The channel's `position` says how far to follow. `remaining` is the offset at which to stop, which is fixed together
 * with the `answer`, since something in the background may go on writing. `flag` says that the reader has had all
 * output. */
static bool advance_output(struct channel *channel) {
    enum { PREFIX = 9 };
    static uint8_t payload[MAX_PAYLOAD];
    struct log *log = &channel->process->log;
    if (fail_if_refused(channel)) return false;
    if (buffer_size(&channel->answer) == 0 && has_reached_its_end(channel)) {
        process_describe(channel->process, &channel->answer);
        channel->remaining = log_total(log);
    }
    if (!channel_can_send(channel)) return false;
    enum stream stream;
    uint64_t *cursor = &channel->reader.position;
    size_t size = log_read(log, cursor, channel->remaining, &stream, payload + PREFIX, sizeof payload - PREFIX);
    if (size == 0) {
        channel->flag = buffer_size(&channel->answer) > 0;
        if (channel->flag)
            channel_send(channel, FRAME_DONE, buffer_bytes(&channel->answer), buffer_size(&channel->answer));
        return false;
    }
    struct buffer prefix = {.data = payload, .capacity = PREFIX};
    put_u8(&prefix, (uint8_t)stream);
    put_u64(&prefix, *cursor);
    channel_send(channel, FRAME_DATA, payload, PREFIX + size);
    *cursor += size;
    return true;
}

static void release_output(struct channel *channel) {
    log_detach(&channel->process->log, &channel->reader, !channel->flag);
}

void open_output(struct channel *channel, struct reader *request) {
    const char *id = take_text(request);
    uint64_t cursor = take_u64(request);
    channel->position = take_u8(request);
    channel->reader = (struct log_reader){.position = MIN(cursor, 1ULL << 62), .until = take_u64(request)};
    channel->remaining = UINT64_MAX;
    if (!attach(channel, request, id)) return;
    log_attach(&channel->process->log, &channel->reader);
    channel->advance = advance_output;
    channel->release = release_output;
}

static const uint64_t AT_THE_END = UINT64_MAX;

static void pass_input(struct channel *channel, size_t size) {
    channel_consume(channel, size);
    channel->remaining -= size;
    if (channel->position != AT_THE_END) channel->position += size;
}

/* The channel's `position` says where in stdin the `remaining` bytes belong. `flag` says to close stdin after them. */
static bool advance_stdin(struct channel *channel) {
    struct process *process = channel->process;
    struct activity *activity = process->activity;
    size_t ready = (size_t)MIN(buffer_size(&channel->inbound), channel->remaining);
    if (channel->remaining > 0 && channel->position < process->input_size) {
        /* The process has had these bytes already. */
        if (ready > 0) pass_input(channel, (size_t)MIN(ready, process->input_size - channel->position));
        return ready > 0;
    }
    if (!activity || activity->input < 0 || activity->close_input) {
        if (channel->remaining > 0) channel_fail(channel, SUBJECT_STDIN, EPIPE);
        else channel_send(channel, FRAME_DONE, NULL, 0);
        return false;
    }
    /* One write is never interleaved with another. */
    if (buffer_size(&activity->pending_input) > 0 || (process->input_writer && process->input_writer != channel))
        return false;
    if (channel->position != AT_THE_END && channel->position > process->input_size) {
        channel_fail(channel, SUBJECT_STDIN, ESPIPE);
        return false;
    }
    process->input_writer = channel;
    if (channel->remaining == 0) {
        if (channel->flag) {
            streams_end_input(activity);
            process->input_ended = true;
        }
        channel_send(channel, FRAME_DONE, NULL, 0);
        return false;
    }
    if (ready == 0) return false;
    ssize_t written = write(activity->input, buffer_bytes(&channel->inbound), ready);
    if (written < 0 && errno == EAGAIN) {
        loop_watch(activity->input, POLLOUT, NULL, NULL);
        return false;
    }
    if (written < 0) {
        close_fd(&activity->input);
        return true;
    }
    streams_note_input(process, buffer_bytes(&channel->inbound), (size_t)written);
    pass_input(channel, (size_t)written);
    return true;
}

static void release_stdin(struct channel *channel) {
    if (channel->process->input_writer != channel) return;
    channel->process->input_writer = NULL;
    loop_wake_within(0);
}

void open_stdin(struct channel *channel, struct reader *request) {
    const char *id = take_text(request);
    channel->position = take_u64(request);
    channel->remaining = take_u64(request);
    channel->flag = take_u8(request);
    if (!attach(channel, request, id)) return;
    channel->advance = advance_stdin;
    channel->release = release_stdin;
}

static bool advance_signal(struct channel *channel) {
    if (!process_is_dying(channel->process)) send_state(channel, FRAME_DONE);
    return false;
}

void open_signal(struct channel *channel, struct reader *request) {
    const char *id = take_text(request);
    int number = take_u8(request);
    bool only_leader = request->left > 0 && take_u8(request);
    if (!attach(channel, request, id)) return;
    if (number == SIGKILL) process_kill(channel->process, STATUS_CANCELLED);
    else if (only_leader) process_signal_leader(channel->process, number);
    else process_signal(channel->process, number);
    channel->advance = advance_signal;
}

/* A terminal that has closed has no size to change. */
void open_resize(struct channel *channel, struct reader *request) {
    const char *id = take_text(request);
    uint32_t size = take_u32(request);
    if (!attach(channel, request, id)) return;
    const struct activity *activity = channel->process->activity;
    if (activity && activity->input >= 0 && !terminal_resize(activity->input, size))
        channel_fail(channel, SUBJECT_REQUEST, errno);
    else channel_send(channel, FRAME_DONE, NULL, 0);
}
