/* Adds up what the sandbox's processes use, which needs no cgroup. */
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "../common/system.h"
#include "operations.h"
#include "worker.h"

/* Adds up the fields `first` to `last` of a process's file. They are counted from 0, after any name in brackets. */
static uint64_t sum_of(int proc, const char *pid, const char *file, int first, int last) {
    char path[NAME_MAX + 16], text[1024];
    snprintf(path, sizeof path, "%s/%s", pid, file);
    if (!read_text(proc, path, text, sizeof text)) return 0;
    char *name_end = strrchr(text, ')');
    char *rest = name_end && name_end[1] ? name_end + 2 : text;
    uint64_t sum = 0;
    for (int field = 0; rest && field <= last; field++) {
        const char *word = strsep(&rest, " ");
        if (field >= first) sum += strtoull(word, NULL, 10);
    }
    return sum;
}

void report_load(struct reader *request) {
    const char *path = take_text(request);
    worker_check(request);
    struct sysinfo machine;
    cpu_set_t cpus;
    DIR *listing = opendir(path);
    if (!listing || sysinfo(&machine) < 0 || sched_getaffinity(0, sizeof cpus, &cpus) < 0) worker_fail_at(path);
    uint64_t ticks = 0;
    uint64_t resident = 0;
    uint64_t mapped = 0;
    uint64_t page = (uint64_t)getpagesize();
    for (struct dirent *entry; (entry = readdir(listing));) {
        if (*entry->d_name < '1' || *entry->d_name > '9') continue;
        ticks += sum_of(dirfd(listing), entry->d_name, "stat", 11, 14); /* This includes its reaped children. */
        resident += sum_of(dirfd(listing), entry->d_name, "statm", 1, 1);
        mapped += sum_of(dirfd(listing), entry->d_name, "statm", 2, 2);
    }
    closedir(listing);
    put_u64(&worker_output, ticks * 1000 / (uint64_t)sysconf(_SC_CLK_TCK));
    put_u64(&worker_output, (resident - MIN(mapped, resident)) * page);
    put_u64(&worker_output, mapped * page);
    put_u64(&worker_output, (uint64_t)CPU_COUNT(&cpus));
    put_u64(&worker_output, (uint64_t)machine.totalram * machine.mem_unit);
}
