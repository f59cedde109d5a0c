/* Reports changes in a folder until the server closes the channel. */
#include <errno.h>
#include <fnmatch.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "../common/system.h"
#include "operations.h"
#include "walk.h"
#include "worker.h"

enum change {
    NONE,
    READY = 'r',
    CREATED = 'c',
    MODIFIED = 'm',
    REMOVED = 'd',
    OVERFLOWED = 'o',
    UPLOADED = 'u',
    ATTRIBUTES = 'a',
    RENAMED = 'f'
};

static int notifier;
static bool recursive;
static char **folders; /* The index is the watch descriptor. */
static size_t folder_count;

static void report(enum change change, const char *path) {
    put_u8(&worker_output, (uint8_t)change);
    put_text(&worker_output, path);
    worker_flush_if_full();
}

/* A new folder may be filled before it is watched, so what is found in one is reported too. */
static bool add_watch(const struct visit *entry, void *is_new) {
    if (is_new && entry->depth > 0) report(CREATED, entry->path);
    if (!S_ISDIR(entry->status.st_mode) && entry->depth > 0) return false;
    int watch = inotify_add_watch(
        notifier, entry->path, IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_ONLYDIR | IN_EXCL_UNLINK);
    if (watch < 0 && errno == ENOSPC) worker_fail(SUBJECT_RESOURCES, ENOSPC, "");
    if (watch < 0 && entry->depth == 0 && !is_new) worker_fail_at(entry->path);
    if (watch < 0) return false;
    while (folder_count <= (size_t)watch) {
        folders = reallocate(folders, (folder_count + 1) * sizeof *folders);
        folders[folder_count++] = NULL;
    }
    free(folders[watch]);
    folders[watch] = duplicate(entry->path);
    return recursive;
}

/* A folder that was moved away keeps its watches, under paths that are no longer true. */
static void drop_watches(const char *path) {
    size_t length = strlen(path);
    for (size_t watch = 0; watch < folder_count; watch++) {
        char *folder = folders[watch];
        if (!folder || strncmp(folder, path, length) != 0 || (folder[length] && folder[length] != '/')) continue;
        inotify_rm_watch(notifier, (int)watch);
        free(folder);
        folders[watch] = NULL;
    }
}

static enum change change_in(const struct inotify_event *event) {
    static uint32_t cookie; /* This identifies the latest rename of a worker's temporary file. */
    static enum change published;
    if (fnmatch(TEMPORARY_PREFIX "*.tmp", event->name, 0) == 0) {
        if (event->mask & IN_MOVED_FROM && !(event->mask & IN_ISDIR)) {
            cookie = event->cookie;
            published = event->name[strlen(TEMPORARY_PREFIX)] == TEMPORARY_REPLACES ? MODIFIED : UPLOADED;
        }
        return NONE;
    }
    if (event->mask & IN_MOVED_TO) return cookie && event->cookie == cookie ? published : CREATED;
    if (event->mask & IN_MOVED_FROM) return RENAMED;
    if (event->mask & IN_ATTRIB) return ATTRIBUTES;
    if (event->mask & IN_CREATE) return CREATED;
    return event->mask & IN_DELETE ? REMOVED : MODIFIED;
}

static void handle(const struct inotify_event *event, const char *root) {
    if (event->mask & IN_Q_OVERFLOW) report(OVERFLOWED, root);
    const char *folder = event->wd >= 0 && (size_t)event->wd < folder_count ? folders[event->wd] : NULL;
    if (folder && event->mask & IN_IGNORED && !strcmp(folder, root)) {
        report(REMOVED, root);
        worker_flush();
        worker_fail(SUBJECT_PATH, ENOENT, root);
    }
    enum change change = folder && event->len > 0 ? change_in(event) : NONE;
    if (change == NONE) return;
    char *path;
    if (asprintf(&path, "%s%s%s", folder, folder[strlen(folder) - 1] == '/' ? "" : "/", event->name) < 0)
        worker_fail(SUBJECT_RESOURCES, ENOMEM, "");
    report(change, path);
    if (recursive && event->mask & IN_ISDIR && change == CREATED) walk(path, SKIP_ALL, add_watch, path);
    if (recursive && event->mask & IN_ISDIR && (change == REMOVED || change == RENAMED)) drop_watches(path);
    free(path);
}

void watch_folder(struct reader *request) {
    const char *root = take_text(request);
    recursive = take_u8(request);
    worker_check(request);
    notifier = inotify_init1(IN_CLOEXEC);
    if (notifier < 0) worker_fail(SUBJECT_RESOURCES, errno, "");
    walk(root, SKIP_BELOW_ROOT, add_watch, NULL);
    report(READY, root);
    for (;;) {
        worker_flush();
        struct pollfd waiting[] = {{.fd = notifier, .events = POLLIN}, {.fd = WORKER_SOCKET, .events = POLLIN}};
        if (poll(waiting, COUNT(waiting), -1) < 0 && errno != EINTR) worker_fail(SUBJECT_RESOURCES, errno, "");
        if (waiting[1].revents) return;
        if (!waiting[0].revents) continue;
        static _Alignas(struct inotify_event) char events[16384];
        ssize_t size = read(notifier, events, sizeof events);
        if (size < 0) worker_fail(SUBJECT_RESOURCES, errno, "");
        for (const char *next = events; next < events + size;) {
            const struct inotify_event *event = (const void *)next;
            handle(event, root);
            next += sizeof *event + event->len;
        }
    }
}
