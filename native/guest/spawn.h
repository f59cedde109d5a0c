/* Starting a command under a keeper.
 *
 * The keeper is a small subreaper between the guest and the command. Whatever the command starts,
 * however it detaches, stays below the keeper, which exits with the last of them. So descendants can
 * be found without a cgroup, and the keeper's exit proves that none is left. */
#ifndef SANDYARD_SPAWN_H
#define SANDYARD_SPAWN_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct command {
    const char **argv; /* with `shell`, only the script */
    const char **env;
    const char *cwd, *user;
    bool shell;
    uint32_t terminal; /* its size, or 0 for pipes */
};

struct spawn_fds {
    int stdio[3];
    int start; /* gets a start_report with the PID, another if the start fails, then end of file */
    int exits; /* gets an exit_report */
};

struct start_report {
    int32_t pid, subject, error; /* all 0: the program cannot run, and the command is about to exit */
};

struct exit_report {
    int32_t keeper, wait_status;
    int64_t peak_kib; /* of the command, or of the largest child that it waited for */
};

/* Returns the keeper's PID, or -1 with errno set. */
pid_t spawn(const struct command *command, const struct spawn_fds *fds);

#endif
