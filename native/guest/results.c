#include "results.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../common/system.h"
#include "channel.h"
#include "process.h"
#include "workload.h"

/* A server that stays connected for this long after it was sent a result has recorded it. */
enum { TIME_TO_RECORD_MS = 30000, MAX_RESULTS = 1000 };

static const char *path;
static int file = -1;
static uint64_t output_left;
static int64_t connected_until;

void results_setup(const char *destination, uint64_t output_limit) {
    output_left = output_limit;
    if (destination && *destination == '/') {
        path = duplicate(destination);
        unlink(path); /* An earlier boot may have left this file. */
    } else if (destination) {
        file = atoi(destination);
    }
}

void results_note_server_gone(void) { connected_until = clock_ms(CLOCK_MONOTONIC); }

static bool may_be_unrecorded(const struct process *process) {
    return !process->refused_error &&
           (!process->reported_at || process->reported_at + TIME_TO_RECORD_MS > connected_until);
}

static bool write_state(const struct process *process) {
    struct buffer state = {0};
    char hex[256] = "";
    process_describe(process, &state);
    for (size_t i = 0; i < buffer_size(&state) && 2 * i + 3 <= sizeof hex; i++)
        snprintf(hex + 2 * i, 3, "%02x", buffer_bytes(&state)[i]);
    buffer_free(&state);
    return dprintf(file, "state %s %s\n", process->id, hex) > 0;
}

static bool write_output(struct process *process) {
    static uint8_t data[MAX_PAYLOAD];
    enum stream stream;
    uint64_t offset = 0;
    for (size_t size; (size = log_read(&process->log, &offset, UINT64_MAX, &stream, data, sizeof data)) > 0;) {
        if (size > output_left) return false;
        int header = dprintf(file, "output %s %d %llu %zu\n", process->id, stream, (unsigned long long)offset, size);
        if (header < 0 || !write_all(file, data, size)) return false;
        output_left -= MIN(output_left, size + (size_t)header);
        offset += size;
    }
    return true;
}

/* Writes the states first, newest first, since the file may be cut short. */
static void write_results(void) {
    static struct process *chosen[MAX_RESULTS];
    size_t count = 0;
    for (struct process *process = process_newest(); process && count < MAX_RESULTS; process = process->previous)
        if (may_be_unrecorded(process)) chosen[count++] = process;
    for (size_t i = 0; i < count && write_state(chosen[i]); i++) {}
    for (size_t i = 0; i < count && write_output(chosen[i]); i++) {}
}

_Noreturn void results_save_and_exit(int code) {
    workload_end(); /* After this, nothing else can write to the file. */
    if (path) {
        unlink(path);
        file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
    }
    if (connections_count() > 0) results_note_server_gone();
    if (file >= 0) write_results();
    exit(code);
}
