#include "walk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../common/system.h"
#include "worker.h"

struct walk {
    enum leniency leniency;
    visitor *visit;
    void *context;
};

char kind_of(mode_t mode) { return S_ISREG(mode) ? 'f' : S_ISDIR(mode) ? 'd' : S_ISLNK(mode) ? 'l' : 'o'; }

static int by_name(const void *left, const void *right) { return strcmp(*(char *const *)left, *(char *const *)right); }

static size_t read_names(DIR *listing, const char *path, char ***names) {
    size_t count = 0, capacity = 0;
    for (struct dirent *entry; (errno = 0, entry = readdir(listing));) {
        if (is_dot_or_dot_dot(entry->d_name)) continue;
        if (count == capacity) *names = reallocate(*names, (capacity = capacity * 2 + 64) * sizeof **names);
        (*names)[count++] = duplicate(entry->d_name);
    }
    if (errno) worker_fail_at(path);
    if (count > 0) qsort(*names, count, sizeof **names, by_name);
    return count;
}

static void descend(const struct walk *walk, const struct visit *folder) {
    int dir = openat(folder->dir, folder->name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | (folder->depth ? O_NOFOLLOW : 0));
    DIR *listing = dir < 0 ? NULL : fdopendir(dir);
    if (!listing) {
        if (walk->leniency < (folder->depth ? PASS_OVER_BELOW_ROOT : PASS_OVER_ALL)) worker_fail_at(folder->path);
        close_fd(&dir);
        return;
    }
    char **names = NULL;
    size_t count = read_names(listing, folder->path, &names);
    if (count > 0 && folder->depth == MAX_DEPTH) worker_fail(ABOUT_PATH, EMLINK, folder->path);
    const char *separator = folder->path[strlen(folder->path) - 1] == '/' ? "" : "/";
    for (size_t i = 0; i < count; i++) {
        char *path;
        if (asprintf(&path, "%s%s%s", folder->path, separator, names[i]) < 0) worker_fail(ABOUT_RESOURCES, ENOMEM, "");
        struct visit entry = {.dir = dir, .name = names[i], .path = path, .depth = folder->depth + 1};
        if (fstatat(dir, names[i], &entry.status, AT_SYMLINK_NOFOLLOW) < 0) {
            if (errno != ENOENT && walk->leniency == PASS_OVER_NONE) worker_fail_at(path);
        } else if (walk->visit(&entry, walk->context) && S_ISDIR(entry.status.st_mode)) {
            descend(walk, &entry);
        }
        free(path);
        free(names[i]);
    }
    free(names);
    closedir(listing);
}

void walk(const char *root, enum leniency leniency, visitor *visit, void *context) {
    struct visit entry = {.dir = AT_FDCWD, .name = root, .path = root};
    if (stat(root, &entry.status) < 0) {
        if (leniency == PASS_OVER_ALL) return;
        worker_fail_at(root);
    }
    if (visit(&entry, context) && S_ISDIR(entry.status.st_mode))
        descend(&(struct walk){leniency, visit, context}, &entry);
}
