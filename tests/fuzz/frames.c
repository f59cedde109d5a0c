/* Feeds a whole connection's bytes through the guest's framing, operations, process records and logs.
 * Nothing is forked or signalled: a command is a few bytes of output, and lives until it is killed. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../../native/common/descendants.h"
#include "../../native/common/system.h"
#include "../../native/guest/loop.h"
#include "../../native/guest/operations.h"
#include "../../native/guest/pause.h"
#include "../../native/guest/process.c" /* Its records are forgotten after each input. */

static pid_t subreapers = 1 << 23; /* This is above any real PID. */

pid_t __wrap_fork(void) { return errno = EAGAIN, -1; }
size_t process_tree_list(struct process_tree tree, struct descendant **all) { return (void)tree, *all = NULL, 0; }
size_t process_tree_signal(struct process_tree tree, int number) { return (void)tree, (void)number, 0; }

size_t process_tree_kill(struct process_tree tree) {
    for (struct process *process = active; process; process = process->activity->next)
        if (process->activity->subreaper == tree.subreaper) {
            process->activity->subreaper = 0;
            record_exit(process->activity, 9, 0);
        }
    return 0;
}

pid_t spawn(const struct command *command, const struct spawn_fds *fds) {
    static const char output[3000];
    struct start_report report = {++subreapers, SUBJECT_CWD, *command->cwd == '!' ? ENOENT : 0};
    size_t size = strlen(command->user);
    for (const char **word = command->env; *word; word++) size += strlen(*word);
    write_all(fds->start, &report, sizeof report);
    write_all(fds->stdio[1], command->argv[0], MIN(strlen(command->argv[0]), sizeof output));
    write_all(fds->stdio[2], output, MIN(size * 100, sizeof output));
    if (command->shell) write_all(fds->exits, &(struct exit_report){subreapers, 0, 0}, sizeof(struct exit_report));
    return subreapers;
}

static void turn(void) {
    processes_turn();
    pause_turn();
    connections_turn();
    loop_wake_within(0);
    loop_wait();
}

static void open_harmless(struct channel *channel, struct reader *request) {
    if (request->left > 0 && *request->next == OP_SHUTDOWN) channel_fail(channel, SUBJECT_REQUEST, ENOSYS);
    else open_operation(channel, request);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool ready;
    static uint8_t answer[1 << 16];
    if (!ready && !(ready = signal(SIGPIPE, SIG_IGN) != SIG_ERR && processes_setup(-1))) abort();
    connections_setup("boot", open_harmless);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) < 0) abort();
    connection_add(ends[0], ends[0], -1);
    for (size_t sent = 0, idle = 0; idle < 4; turn()) { /* The pieces split frames anywhere. */
        size_t piece = MIN(size - sent, 97);
        if (piece == 0 || write(ends[1], data + sent, piece) < 0) idle++;
        else sent += piece;
        while (read(ends[1], answer, sizeof answer) > 0) {}
    }
    close(ends[1]);
    while (connections_count() > 0) turn();
    open_pause(&(struct channel){0}, &(struct reader){(const uint8_t *)"", 1, false});
    for (; active; turn())
        for (struct process *process = active; process; process = process->activity->next) {
            process->log.expected_until = 0; /* No reader will come back. */
            process_kill(process, STATUS_CANCELLED);
        }
    /* The records stay, since closed logs are linked to each other. Only their IDs are free again. */
    memset(buckets, 0, sizeof buckets);
    record_count = 0;
    return 0;
}
