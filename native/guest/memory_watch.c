#include "memory_watch.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/shm.h>
#include <unistd.h>

#include "../common/descendants.h"
#include "../common/system.h"
#include "loop.h"
#include "workload.h"

enum { MAX_FOLDERS = 64, MIN_INTERVAL_MS = 20, MAX_INTERVAL_MS = 1000 };

/* A sandbox is expected to take at most this many bytes in a millisecond. That sets how often it is checked. */
enum { MAX_GROWTH_RATE = 2 << 20, MAX_GROWTH_RATE_WHEN_GROWING = 16 << 20 };

/* The watch takes at most this fraction of the time, however many processes there are. */
enum { TIME_DIVISOR = 10 };

static int64_t limit, last_total, next_check;
static int folders[MAX_FOLDERS];
static size_t folder_count;
static uint64_t kills, last_progress;
static pid_t victim;
static bool was_busy;

void memory_watch_option(const char *name, const char *value) {
    if (!strcmp(name, "--watch-memory")) limit = atoll(value);
    if (!strcmp(name, "--memory-folder") && folder_count < MAX_FOLDERS)
        folders[folder_count++] = *value == '/' ? open(value, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : atoi(value);
}

uint64_t memory_watch_kills(void) { return kills; }

/* Reads a line such as "RssAnon:  12 kB", and gives 0 for a line with another name. */
static int64_t bytes_in(const char *line, const char *name) {
    return strncmp(line, name, strlen(name)) ? 0 : atoll(line + strlen(name)) * 1024;
}

/* Measures a process quickly, but counts a shared page for every process that has it. */
static int64_t resident_bytes(pid_t pid) {
    char path[32], text[8192], *rest = text;
    int64_t total = 0;
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    if (!read_text(AT_FDCWD, path, text, sizeof text)) return 0;
    for (const char *line; (line = strsep(&rest, "\n"));)
        total += bytes_in(line, "RssAnon:") + bytes_in(line, "RssShmem:") + bytes_in(line, "VmSwap:");
    return total;
}

/* Divides each page among the processes that share it, and leaves out the pages of files. */
static int64_t proportional_bytes(pid_t pid) {
    FILE *mappings = workload_open(pid, "smaps");
    if (!mappings) return resident_bytes(pid);
    int64_t total = 0, proportional = 0;
    bool is_shared_memory = false;
    for (char line[8192]; fgets(line, sizeof line, mappings);) {
        bool starts_mapping = *line < 'A' || *line > 'Z';
        if (starts_mapping) is_shared_memory = strstr(line, " /dev/zero (deleted)") || strstr(line, " [anon_shmem:");
        else if (!strncmp(line, "Pss:", 4)) proportional = bytes_in(line, "Pss:");
        else if (strncmp(line, "Anonymous:", 10)) total += bytes_in(line, "SwapPss:");
        else total += is_shared_memory ? proportional : MIN(proportional, bytes_in(line, "Anonymous:"));
    }
    fclose(mappings);
    return total;
}

/* A memfd lies on a tmpfs that is mounted nowhere and has no size. */
static bool holds_memfds(const struct statfs *system) { return system->f_type == TMPFS_MAGIC && !system->f_blocks; }

/* Adds up files in a tmpfs, memfds and System V segments, whether they are mapped or not. */
static int64_t file_bytes(void) {
    int64_t total = 0, inodes = 0;
    struct statfs system;
    struct shm_info segments;
    for (size_t i = 0; i < folder_count; i++)
        if (fstatfs(folders[i], &system) == 0) total += (int64_t)(system.f_blocks - system.f_bfree) * system.f_frsize;
    if (shmctl(0, SHM_INFO, (void *)&segments) >= 0)
        total += (int64_t)(segments.shm_rss + segments.shm_swp) * getpagesize();
    workload_add_deleted_files(holds_memfds, &total, &inodes);
    return total;
}

/* Returns what the processes hold together, and finds the one that holds the most. */
static int64_t process_bytes(int64_t bytes_of(pid_t), pid_t *largest) {
    struct descendant *all;
    int64_t total = 0, most = 0;
    for (size_t i = process_tree_list((struct process_tree){.subreaper = getpid()}, &all); i-- > 0;) {
        int64_t bytes = workload_includes(all[i].pid) ? bytes_of(all[i].pid) : 0;
        if (bytes > most) {
            most = bytes;
            *largest = all[i].pid;
        }
        total += bytes;
    }
    free(all);
    return total;
}

/* A process that was killed takes a while to give its memory back, and no other must die for that. */
static bool is_still_dying(pid_t pid) { return pid && resident_bytes(pid) > 0; }

/* Returns what the sandbox holds, and kills its largest process if that is too much. */
static int64_t enforce(void) {
    pid_t largest = 0;
    int64_t files = file_bytes();
    int64_t total = files + process_bytes(resident_bytes, &largest);
    if (total > limit) total = files + process_bytes(proportional_bytes, &largest);
    if (!is_still_dying(victim)) victim = 0;
    if (total > limit && !victim && largest && kill(largest, SIGKILL) == 0) {
        victim = largest;
        kills++;
    }
    return total;
}

static void check_memory(void) {
    int64_t began = clock_ms(CLOCK_THREAD_CPUTIME_ID);
    uint64_t progress = workload_progress();
    int64_t total = progress == last_progress && !victim ? last_total : enforce();
    int64_t speed = total - last_total > limit / 64 ? MAX_GROWTH_RATE_WHEN_GROWING : MAX_GROWTH_RATE;
    int64_t interval = MAX(MIN((limit - total) / speed, MAX_INTERVAL_MS), MIN_INTERVAL_MS);
    int64_t spent = clock_ms(CLOCK_THREAD_CPUTIME_ID) - began;
    next_check = clock_ms(CLOCK_MONOTONIC) + MAX(interval, victim ? 0 : spent * TIME_DIVISOR);
    last_total = total;
    last_progress = progress;
}

void memory_watch_turn(void) {
    if (!limit) return;
    bool busy = workload_exists();
    int64_t now = clock_ms(CLOCK_MONOTONIC);
    if (busy && !was_busy) next_check = now + MIN_INTERVAL_MS;
    if (busy && now >= next_check) check_memory();
    was_busy = busy;
    if (busy) loop_wake_within(next_check - clock_ms(CLOCK_MONOTONIC));
}
