#include "disk_usage.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/descendants.h"
#include "../common/system.h"
#include "workload.h"

enum { MAX_FOLDERS = 128, MAX_DEPTH = 512, ENTRIES_BETWEEN_CHECKS = 256 };

static int folders[MAX_FOLDERS];
static size_t folder_count;
static const char *backing_file;
static uint64_t disk_blocks;

struct scan {
    struct usage usage;
    int64_t stop_below[RESOURCES];
    dev_t device;
    size_t entries;
};

void disk_add_folder(int fd) {
    if (fd >= 0 && folder_count < MAX_FOLDERS) folders[folder_count++] = fd;
}

void disk_set_backing_file(const char *name) { backing_file = name; }

static int64_t capped_product(uint64_t count, int64_t size) {
    return (int64_t)MIN(count, (1ULL << 60) / (uint64_t)MAX(size, 1)) * size;
}

/* Returns the bytes that the sandbox's file system has accepted, but not yet written to its sparse backing file. */
static int64_t unwritten_bytes(void) {
    struct stat file;
    struct statfs root;
    if (!backing_file || fstatat(folders[0], backing_file, &file, 0) < 0 || statfs("/", &root) < 0) return 0;
    return MAX(capped_product(root.f_blocks - root.f_bfree, root.f_frsize) - file.st_blocks * 512, 0);
}

bool disk_read_space(struct space *space) {
    struct statfs disk;
    if (folder_count == 0 || fstatfs(folders[0], &disk) < 0) return false;
    disk_blocks = disk.f_blocks;
    *space = (struct space){
        .total = {capped_product(disk.f_blocks, disk.f_frsize), capped_product(disk.f_files, 1)},
        .free = {MAX(capped_product(disk.f_bavail, disk.f_frsize) - unwritten_bytes(), 0),
                 capped_product(disk.f_ffree, 1)},
    };
    return true;
}

/* An overlay has a device and a type of its own, but reports the size of the disk below it. */
bool disk_holds(const struct statfs *system) { return system->f_blocks == disk_blocks; }

static void stop_if_filling(const struct scan *scan) {
    struct space space;
    if (!disk_read_space(&space)) return;
    for (enum resource each = 0; each < RESOURCES; each++)
        if (space.free[each] < scan->stop_below[each]) workload_stop();
}

static void add_folder(struct scan *scan, int parent, const char *name, int depth) {
    int fd = depth < MAX_DEPTH ? openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC) : -1;
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing) {
        scan->usage.complete = false;
        close_fd(&fd);
        return;
    }
    for (struct dirent *entry; (entry = readdir(listing));) {
        struct stat status;
        if (is_dot_or_dot_dot(entry->d_name) || fstatat(fd, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) < 0) continue;
        bool is_folder = S_ISDIR(status.st_mode);
        if (is_folder && status.st_dev != scan->device) continue;
        scan->usage.used[BYTES] += status.st_blocks * 512 / (is_folder ? 1 : MAX((int64_t)status.st_nlink, 1));
        scan->usage.used[INODES]++;
        if (++scan->entries % ENTRIES_BETWEEN_CHECKS == 0) stop_if_filling(scan);
        if (is_folder) add_folder(scan, fd, entry->d_name, depth + 1);
    }
    closedir(listing);
}

/* A mapping also keeps a deleted file alive, and does not show the file's size. */
static bool maps_deleted_file(pid_t pid) {
    FILE *maps = workload_open(pid, "maps");
    bool found = false;
    for (char line[8192]; maps && !found && fgets(line, sizeof line, maps);) {
        const char *path = strchr(line, '/');
        found = path && strstr(path, " (deleted)\n") && strncmp(path, "/dev/", 5) && strncmp(path, "/memfd:", 7) &&
                strncmp(path, "/SYSV", 5);
    }
    if (maps) fclose(maps);
    return found;
}

static bool any_maps_deleted_file(void) {
    struct descendant *all;
    bool found = false;
    for (size_t i = process_tree_list((struct process_tree){.subreaper = getpid()}, &all); !found && i-- > 0;)
        found = workload_includes(all[i].pid) && maps_deleted_file(all[i].pid);
    free(all);
    return found;
}

struct usage disk_measure(const int64_t tolerated[RESOURCES]) {
    struct space space = {0};
    struct scan scan = {.usage.complete = disk_read_space(&space)};
    struct usage *usage = &scan.usage;
    for (enum resource each = 0; each < RESOURCES; each++) scan.stop_below[each] = space.free[each] - tolerated[each];
    for (size_t i = 0; i < folder_count; i++) {
        struct stat status;
        if (fstat(folders[i], &status) < 0) continue;
        scan.device = status.st_dev;
        if (S_ISDIR(status.st_mode)) add_folder(&scan, folders[i], ".", 0);
        else usage->used[BYTES] += status.st_blocks * 512; /* This is a file that is mounted by itself. */
    }
    usage->used[BYTES] += unwritten_bytes();
    usage->complete &= workload_add_deleted_files(disk_holds, &usage->used[BYTES], &usage->used[INODES]);
    usage->complete &= !any_maps_deleted_file();
    workload_resume();
    return *usage;
}
