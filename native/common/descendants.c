#include "descendants.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "system.h"

enum { MOST_STOP_ROUNDS = 4 };

struct task {
    pid_t pid, parent, session;
    char state;
    bool member;
};

static bool read_task(int proc, const char *name, struct task *task) {
    char path[300], text[512];
    if (*name < '1' || *name > '9') return false;
    snprintf(path, sizeof path, "%s/stat", name);
    if (!read_text(proc, path, text, sizeof text)) return false;
    const char *fields = strrchr(text, ')'); /* the name before it can hold anything */
    *task = (struct task){.pid = atoi(name)};
    return fields && sscanf(fields, ") %c %d %*d %d", &task->state, &task->parent, &task->session) == 3;
}

static int by_pid(const void *left, const void *right) {
    return ((const struct task *)left)->pid - ((const struct task *)right)->pid;
}

static size_t list_tasks(struct task **tasks) {
    size_t count = 0, capacity = 0;
    DIR *proc = opendir("/proc");
    if (!proc) return 0;
    for (struct dirent *entry; (entry = readdir(proc));) {
        if (count == capacity) *tasks = reallocate(*tasks, (capacity = capacity * 2 + 64) * sizeof **tasks);
        if (read_task(dirfd(proc), entry->d_name, &(*tasks)[count])) count++;
    }
    closedir(proc);
    if (count > 0) qsort(*tasks, count, sizeof **tasks, by_pid);
    return count;
}

size_t family_list(struct family family, struct relative **relatives) {
    *relatives = NULL;
    if (family.keeper <= 0 && family.session <= 0) return 0;
    struct task *tasks = NULL;
    size_t count = list_tasks(&tasks), found = 0;
    *relatives = allocate(count * sizeof **relatives);
    for (bool grew = true; grew;) {
        grew = false;
        for (struct task *task = tasks; count > 0 && task < tasks + count; task++) {
            if (task->member) continue;
            struct task *parent = bsearch(&(struct task){.pid = task->parent}, tasks, count, sizeof *tasks, by_pid);
            task->member = (parent && parent->member) || (family.keeper > 0 && task->parent == family.keeper) ||
                           (family.session > 0 && task->session == family.session);
            grew |= task->member;
            if (task->member)
                (*relatives)[found++] =
                    (struct relative){task->pid, task->parent, task->state, parent ? parent->state : 0};
        }
    }
    free(tasks);
    return found;
}

size_t family_signal(struct family family, int number) {
    struct relative *relatives;
    size_t count = family_list(family, &relatives), found = 0;
    for (size_t i = 0; i < count; i++) found += kill(relatives[i].pid, number) == 0;
    free(relatives);
    return found;
}

size_t family_kill(struct family family) {
    size_t before = 0;
    for (int round = 0; round < MOST_STOP_ROUNDS; round++) {
        size_t stopped = family_signal(family, SIGSTOP);
        if (stopped <= before) break;
        before = stopped;
    }
    return family_signal(family, SIGKILL);
}
