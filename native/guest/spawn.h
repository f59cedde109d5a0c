/* Starts a command under its own subreaper.
 *
 * The subreaper is a small process between the guest and the command. Whatever the command starts,
 * however it detaches, stays below the subreaper, which exits with the last of them. So descendants can
 * be found without a cgroup, and the subreaper's exit proves that none is left. */
#ifndef SANDYARD_SPAWN_H
#define SANDYARD_SPAWN_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct command {
    const char **argv; /* With `shell`, this holds only the script. */
    const char **env;
    const char *cwd, *user;
    bool shell;
    uint32_t terminal; /* This is the terminal's size, or 0 for pipes. */
};

struct spawn_fds {
    int stdio[3];
    int start; /* This gets a start_report with the PID, another if the start fails, and then end of file. */
    int exits; /* This gets an exit_report. */
};

struct start_report {
    int32_t pid, subject, error; /* If all are 0, the program cannot run, and the command is about to exit. */
};

struct exit_report {
    int32_t subreaper, wait_status;
    int64_t peak_kib; /* This is the peak of the command, or of the largest child that it waited for. */
};

/* From now on, a command also gets those of the guest's variables that its own do not replace. */
void spawn_inherit_environment(void);

/* From now on, a command can have only these of the guest's capabilities. The guest needs SETPCAP for that. */
void spawn_keep_capabilities(uint64_t mask);

/* Keeps the others from every program that this process starts. A guest that is to give up SETPCAP calls this first. */
bool spawn_withhold_capabilities(void);

/* From now on, a command has this limit, given as "RESOURCE SOFT HARD", as far as the guest's own hard limit goes. */
bool spawn_set_limit(const char *text);

/* Returns the subreaper's PID, or -1 with errno set. */
pid_t spawn(const struct command *command, const struct spawn_fds *fds);

#endif
