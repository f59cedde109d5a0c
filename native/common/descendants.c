#include "descendants.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "system.h"

enum { MAX_STOP_ROUNDS = 4 };

struct task {
    pid_t pid, parent, session;
    long long began; /* The start time is in clock ticks since the boot. */
    char state;
    bool member;
};

static bool read_task(int proc, const char *name, struct task *task) {
    char path[300], text[512];
    if (*name < '1' || *name > '9') return false;
    snprintf(path, sizeof path, "%s/stat", name);
    if (!read_text(proc, path, text, sizeof text)) return false;
    const char *fields = strrchr(text, ')'); /* The process's name comes before this, and can hold any character. */
    *task = (struct task){.pid = atoi(name)};
    return fields && sscanf(fields, ") %c %d %*d %d %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %lld",
                            &task->state, &task->parent, &task->session, &task->began) == 4;
}

static bool is_adopted(struct process_tree tree, const struct task *task) {
    if (!tree.adopts || task->parent != getpid() || task->session == getsid(0)) return false;
    /* gVisor gives every process the start time 0. */
    int64_t age_ms = task->began ? clock_ms(CLOCK_BOOTTIME) - task->began * 1000 / sysconf(_SC_CLK_TCK) : 0;
    return tree.adopts(tree.context, task->session, age_ms);
}

static int by_pid(const void *left, const void *right) {
    return ((const struct task *)left)->pid - ((const struct task *)right)->pid;
}

static size_t list_tasks(struct task **tasks) {
    size_t count = 0, capacity = 0;
    DIR *proc = opendir("/proc");
    if (!proc) return 0;
    for (struct dirent *entry; (entry = readdir(proc));) {
        if (count == capacity) {
            capacity = capacity * 2 + 64;
            *tasks = reallocate(*tasks, capacity * sizeof **tasks);
        }
        if (read_task(dirfd(proc), entry->d_name, &(*tasks)[count])) count++;
    }
    closedir(proc);
    if (count > 0) qsort(*tasks, count, sizeof **tasks, by_pid);
    return count;
}

size_t process_tree_list(struct process_tree tree, struct descendant **descendants) {
    *descendants = NULL;
    if (tree.subreaper <= 0 && tree.session <= 0) return 0;
    struct task *tasks = NULL;
    size_t count = list_tasks(&tasks);
    size_t found = 0;
    *descendants = allocate(count * sizeof **descendants);
    for (bool grew = true; grew;) {
        grew = false;
        for (struct task *task = tasks; count > 0 && task < tasks + count; task++) {
            if (task->member) continue;
            struct task *parent = bsearch(&(struct task){.pid = task->parent}, tasks, count, sizeof *tasks, by_pid);
            task->member = (parent && parent->member) || (tree.subreaper > 0 && task->parent == tree.subreaper) ||
                           (tree.session > 0 && task->session == tree.session) || is_adopted(tree, task);
            grew |= task->member;
            if (task->member)
                (*descendants)[found++] =
                    (struct descendant){task->pid, task->parent, task->state, parent ? parent->state : 0};
        }
    }
    free(tasks);
    return found;
}

size_t process_tree_signal(struct process_tree tree, int number) {
    struct descendant *descendants;
    size_t count = process_tree_list(tree, &descendants);
    size_t found = 0;
    for (size_t i = 0; i < count; i++)
        if (kill(descendants[i].pid, number) == 0) found++;
    free(descendants);
    return found;
}

size_t process_tree_kill(struct process_tree tree) {
    size_t before = 0;
    for (int round = 0; round < MAX_STOP_ROUNDS; round++) {
        size_t stopped = process_tree_signal(tree, SIGSTOP);
        if (stopped <= before) break;
        before = stopped;
    }
    return process_tree_signal(tree, SIGKILL);
}
