#include "workload.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/descendants.h"
#include "../common/system.h"

enum { MAX_KILL_ROUNDS = 200, KILL_PAUSE_US = 2000 };

struct deleted_file {
    dev_t device;
    ino_t inode;
    int64_t bytes;
};

struct deleted_files {
    struct deleted_file *all;
    size_t count, capacity;
};

static struct descendant *stopped_processes;
static size_t stopped_count;

static size_t list_descendants(struct descendant **all) {
    return process_tree_list((struct process_tree){.subreaper = getpid()}, all);
}

bool workload_exists(void) {
    siginfo_t ignored;
    return waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0;
}

/* Every command starts a session, and none can return to ours. */
bool workload_includes(pid_t pid) { return getsid(pid) != getsid(0); }

/* Returns the ID of the newest process in our namespace, or 0 if the kernel does not say. */
static pid_t newest_pid(void) {
    char text[128];
    const char *last = read_text(AT_FDCWD, "/proc/loadavg", text, sizeof text) ? strrchr(text, ' ') : NULL;
    return last ? atoi(last) : 0;
}

uint64_t workload_progress(void) {
    static struct descendant *all;
    static size_t count;
    static pid_t newest_when_listed;
    pid_t newest = newest_pid();
    if (!newest || newest != newest_when_listed) {
        free(all);
        count = list_descendants(&all);
        newest_when_listed = newest;
    }
    struct rusage reaped = {0};
    uint64_t progress = getrusage(RUSAGE_CHILDREN, &reaped) < 0 ? 0 : (uint64_t)reaped.ru_minflt;
    for (size_t i = 0; i < count; i++) {
        clockid_t clock;
        struct timespec used;
        if (clock_getcpuclockid(all[i].pid, &clock) == 0 && clock_gettime(clock, &used) == 0)
            progress += (uint64_t)used.tv_sec * 1000000000 + (uint64_t)used.tv_nsec;
    }
    return progress;
}

/* A change of IDs makes the kernel reset two settings that the guest depends on, so they are restored. */
void workload_set_fs_ids(uid_t uid, gid_t gid) {
    int on_parents_death = 0;
    if (prctl(PR_GET_PDEATHSIG, &on_parents_death) < 0) return;
    setfsgid(gid);
    setfsuid(uid);
    if (prctl(PR_SET_PDEATHSIG, on_parents_death) < 0 || prctl(PR_SET_DUMPABLE, 0) < 0) abort();
}

/* Takes on a process's file system IDs, and returns whether the caller has to change back. */
static bool use_fs_ids_of(pid_t pid) {
    char path[32];
    struct stat owner;
    snprintf(path, sizeof path, "/proc/%d", pid);
    if (stat(path, &owner) < 0 || (owner.st_uid == geteuid() && owner.st_gid == getegid())) return false;
    workload_set_fs_ids(owner.st_uid, owner.st_gid);
    return true;
}

FILE *workload_open(pid_t pid, const char *name) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    bool changed = use_fs_ids_of(pid);
    FILE *file = fopen(path, "re");
    if (changed) workload_set_fs_ids(geteuid(), getegid());
    return file;
}

bool workload_statfs(pid_t pid, int fd, struct statfs *system) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, fd);
    bool changed = use_fs_ids_of(pid);
    bool found = statfs(path, system) == 0;
    if (changed) workload_set_fs_ids(geteuid(), getegid());
    return found;
}

static bool list_deleted_files(pid_t pid, bool counts(const struct statfs *), struct deleted_files *found) {
    char path[300];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *listing = opendir(path);
    if (!listing) return errno != EACCES;
    bool visible = true;
    for (struct dirent *entry; visible && (entry = readdir(listing));) {
        struct stat status;
        struct statfs system;
        snprintf(path, sizeof path, "/proc/%d/fd/%s", pid, entry->d_name);
        if (stat(path, &status) < 0) visible = errno != EACCES;
        else if (S_ISREG(status.st_mode) && status.st_nlink == 0 && statfs(path, &system) == 0 && counts(&system)) {
            if (found->count == found->capacity) {
                found->capacity = found->count * 2 + 16;
                found->all = reallocate(found->all, found->capacity * sizeof *found->all);
            }
            found->all[found->count++] = (struct deleted_file){status.st_dev, status.st_ino, status.st_blocks * 512};
        }
    }
    closedir(listing);
    return visible;
}

static int by_identity(const void *left, const void *right) {
    const struct deleted_file *one = left, *other = right;
    if (one->device != other->device) return one->device < other->device ? -1 : 1;
    return (one->inode > other->inode) - (one->inode < other->inode);
}

bool workload_add_deleted_files(bool counts(const struct statfs *), int64_t *bytes, int64_t *inodes) {
    struct descendant *all;
    struct deleted_files found = {0};
    bool visible = true;
    for (size_t i = list_descendants(&all); i-- > 0;) {
        if (all[i].state == 'Z' || !workload_includes(all[i].pid)) continue;
        bool changed = use_fs_ids_of(all[i].pid);
        visible &= list_deleted_files(all[i].pid, counts, &found);
        if (changed) workload_set_fs_ids(geteuid(), getegid());
    }
    if (found.count > 0) qsort(found.all, found.count, sizeof *found.all, by_identity);
    for (size_t i = 0; i < found.count; i++) {
        if (i > 0 && by_identity(&found.all[i - 1], &found.all[i]) == 0) continue;
        *bytes += found.all[i].bytes;
        *inodes += 1;
    }
    free(found.all);
    free(all);
    return visible;
}

/* Parents stop first and resume last, so that a shell does not see its job stop. */
void workload_stop(void) {
    if (stopped_processes) return;
    stopped_count = list_descendants(&stopped_processes);
    for (struct descendant *one = stopped_processes; one < stopped_processes + stopped_count; one++) {
        bool stopped = one->state == 'T' || one->state == 't';
        if (stopped || !workload_includes(one->pid) || kill(one->pid, SIGSTOP) < 0) one->pid = 0;
    }
}

void workload_resume(void) {
    for (; stopped_count > 0; stopped_count--)
        if (stopped_processes[stopped_count - 1].pid) kill(stopped_processes[stopped_count - 1].pid, SIGCONT);
    free(stopped_processes);
    stopped_processes = NULL;
}

size_t workload_kill(void) {
    struct descendant *all;
    size_t count = list_descendants(&all), alive = 0;
    for (size_t i = 0; i < count; i++)
        if (workload_includes(all[i].pid) && kill(all[i].pid, SIGKILL) == 0) alive += all[i].state != 'Z';
    free(all);
    return alive;
}

void workload_end(void) {
    if (getpid() == 1) kill(-1, SIGKILL);
    else
        for (int round = 0; round < MAX_KILL_ROUNDS && workload_kill() > 0; round++) usleep(KILL_PAUSE_US);
}
