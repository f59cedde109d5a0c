#include "filters.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../common/system.h"
#include "workload.h"

/* A server that was given a pipe as its stdin looks like a filter. So the wait for a filter ends once it has been idle
 * for a while with no input left, or has slept for a long time in total since it last read any. */
enum { MAX_QUIET_MS = 2000, MAX_SLEEP_MS = 30000 };

/* Returns how many bytes are still in it, or -1 if it is not a pipe that has lost its last writer. */
static int left_in_finished_pipe(const char *path, ino_t own_input) {
    char target[64] = "";
    unsigned long long inode;
    if (readlink(path, target, sizeof target - 1) < 0 || sscanf(target, "pipe:[%llu]", &inode) != 1 ||
        inode == own_input)
        return -1;
    struct pollfd input = {.fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)};
    int left = -1;
    if (input.fd >= 0 && poll(&input, 1, 0) > 0 && input.revents & POLLHUP && ioctl(input.fd, FIONREAD, &left) < 0)
        left = 0;
    close_fd(&input.fd);
    return left;
}

/* The guest may not trace, so it can see a process's descriptors only under that process's own IDs. */
static int input_left_for(pid_t pid, ino_t own_input) {
    char path[64];
    struct stat owner;
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    if (stat(path, &owner) < 0) return -1;
    workload_set_fs_ids(owner.st_uid, owner.st_gid);
    int left = left_in_finished_pipe(strcat(path, "/0"), own_input);
    workload_set_fs_ids(geteuid(), getegid());
    return left;
}

/* Finds a field of /proc/PID/stat by its number in proc(5). The second field, the name, can hold any character. */
static const char *field_of(const char *text, int number) {
    const char *field = strrchr(text, ')');
    for (int at = 2; field && at < number; at++) field = strchr(field + 1, ' ');
    return field ? field + 1 : "";
}

enum { SESSION = 6, IGNORED_SIGNALS = 33 };

/* Returns whether /proc shows ignored signals, which gVisor does not. The guest ignores SIGPIPE, so it can tell from
 * its own entry. */
static bool ignored_signals_show(void) {
    char text[1024];
    return read_text(AT_FDCWD, "/proc/self/stat", text, sizeof text) && atoll(field_of(text, IGNORED_SIGNALS)) != 0;
}

/* A shell has its background jobs ignore Ctrl-C and Ctrl-\, and a daemon leaves its session. */
static bool is_in_foreground(pid_t pid, pid_t session) {
    const long long keyboard = 1 << (SIGINT - 1) | 1 << (SIGQUIT - 1);
    char path[64], text[1024];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    return read_text(AT_FDCWD, path, text, sizeof text) && atoi(field_of(text, SESSION)) == session &&
           (atoll(field_of(text, IGNORED_SIGNALS)) & keyboard) != keyboard;
}

struct scan {
    bool found;
    bool runnable; /* Some thread is running, or waits only for a CPU or a disk. */
    uint64_t cpu_ticks, input_left;
};

static void scan_threads(pid_t pid, struct scan *scan) {
    enum { STATE = 3, USER_TIME = 14, SYSTEM_TIME };
    char path[300], text[1024];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    for (struct dirent *entry; threads && (entry = readdir(threads));) {
        snprintf(path, sizeof path, "%s/stat", entry->d_name);
        if (*entry->d_name == '.' || !read_text(dirfd(threads), path, text, sizeof text)) continue;
        scan->runnable |= *field_of(text, STATE) == 'R' || *field_of(text, STATE) == 'D';
        scan->cpu_ticks += (uint64_t)atoll(field_of(text, USER_TIME)) + (uint64_t)atoll(field_of(text, SYSTEM_TIME));
    }
    if (threads) closedir(threads);
}

/* An orphan that is a filter makes all its descendants filters too. A filter may close its stdin once it has read
 * it. */
static struct scan scan_filters(const struct filter_wait *wait, struct process_tree tree, pid_t session) {
    struct scan scan = {0};
    struct descendant *all;
    size_t count = process_tree_list(tree, &all);
    bool *is_filter = allocate(count + 1);
    for (size_t i = 0; i < count; i++) {
        size_t parent = 0;
        while (parent < i && all[parent].pid != all[i].parent) parent++;
        if (parent < i) {
            is_filter[i] = is_filter[parent];
        } else if (all[i].state != 'Z' && is_in_foreground(all[i].pid, session)) {
            int left = input_left_for(all[i].pid, wait->own_input);
            is_filter[i] = left >= 0 || wait->found;
            scan.input_left += (uint64_t)MAX(left, 0);
        }
        if (is_filter[i]) {
            scan.found = true;
            scan_threads(all[i].pid, &scan);
        }
    }
    free(is_filter);
    free(all);
    return scan;
}

bool filters_are_running(struct filter_wait *wait, struct process_tree tree, pid_t session, const struct log *log,
                         int64_t elapsed_ms) {
    struct scan scan = scan_filters(wait, tree, session);
    bool busy = scan.runnable || log->backlog; /* With a backlog, the filter is waiting for a slow reader. */
    uint64_t progress = scan.cpu_ticks + log_total(log);
    /* If ignored signals are hidden, this may be a background job that never reads its input. */
    bool has_work = scan.input_left && ignored_signals_show();
    if (busy || has_work || progress != wait->progress) wait->quiet_ms = 0;
    else wait->quiet_ms += elapsed_ms;
    if (scan.input_left < wait->input_left) wait->asleep_ms = 0;
    else if (!busy) wait->asleep_ms += elapsed_ms;
    wait->progress = progress;
    wait->input_left = scan.input_left;
    wait->found = scan.found && wait->quiet_ms < MAX_QUIET_MS && wait->asleep_ms < MAX_SLEEP_MS;
    return wait->found;
}
