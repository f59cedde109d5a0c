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
    enum skip_errors skip_errors;
    visitor *visit;
    void *context;
};

char kind_of(mode_t mode) {
    if (S_ISREG(mode)) return 'f';
    if (S_ISDIR(mode)) return 'd';
    return S_ISLNK(mode) ? 'l' : 'o';
}

static int by_name(const void *left, const void *right) { return strcmp(*(char *const *)left, *(char *const *)right); }

static size_t read_names(DIR *listing, const char *path, char ***names) {
    size_t count = 0, capacity = 0;
    for (struct dirent *entry; (entry = next_entry(listing));) {
        if (is_dot_or_dot_dot(entry->d_name)) continue;
        if (count == capacity) {
            capacity = capacity * 2 + 64;
            *names = reallocate(*names, capacity * sizeof **names);
        }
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
        if (walk->skip_errors < (folder->depth ? SKIP_BELOW_ROOT : SKIP_ALL)) worker_fail_at(folder->path);
        close_fd(&dir);
        return;
    }
    char **names = NULL;
    size_t count = read_names(listing, folder->path, &names);
    if (count > 0 && folder->depth == MAX_DEPTH) worker_fail(SUBJECT_PATH, EMLINK, folder->path);
    const char *separator = folder->path[strlen(folder->path) - 1] == '/' ? "" : "/";
    for (size_t i = 0; i < count; i++) {
        char *path;
        if (asprintf(&path, "%s%s%s", folder->path, separator, names[i]) < 0)
            worker_fail(SUBJECT_RESOURCES, ENOMEM, "");
        struct visit entry = {.dir = dir, .name = names[i], .path = path, .depth = folder->depth + 1};
        if (fstatat(dir, names[i], &entry.status, AT_SYMLINK_NOFOLLOW) < 0) {
            if (errno != ENOENT && walk->skip_errors == SKIP_NONE) worker_fail_at(path);
        } else if (walk->visit(&entry, walk->context) && S_ISDIR(entry.status.st_mode)) {
            descend(walk, &entry);
        }
        free(path);
        free(names[i]);
    }
    free(names);
    closedir(listing);
}

void walk(const char *root, enum skip_errors skip_errors, visitor *visit, void *context) {
    struct visit entry = {.dir = AT_FDCWD, .name = root, .path = root};
    if (stat(root, &entry.status) < 0) {
        if (skip_errors == SKIP_ALL) return;
        worker_fail_at(root);
    }
    if (visit(&entry, context) && S_ISDIR(entry.status.st_mode))
        descend(&(struct walk){skip_errors, visit, context}, &entry);
}
