#include "attached.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/descendants.h"
#include "../common/system.h"
#include "channel.h"
#include "listeners.h"
#include "loop.h"
#include "user.h"

enum { KEY_SIZE = 32, CHECK_INTERVAL_MS = 1000, MAX_REAP_ROUNDS = 500, REAP_PAUSE_US = 2000 };

static const char *own_folder;
static char key[KEY_SIZE + 1], key_path[PATH_MAX], program_path[PATH_MAX];
static char tag[PATH_MAX + 32]; /* This is a variable of every command, where nothing else tells whose an orphan is. */
static pid_t guest;

static bool use_folder(const char *folder) {
    own_folder = folder;
    if (*folder != '/' || strlen(folder) + sizeof "/guest" > PATH_MAX) return fail_with(EINVAL);
    return sprintf(key_path, "%s/key", folder) > 0 && sprintf(program_path, "%s/guest", folder) > 0;
}

static bool make_key(void) {
    uint8_t bytes[KEY_SIZE / 2];
    if (getrandom(bytes, sizeof bytes, 0) != (ssize_t)sizeof bytes) return false;
    for (size_t i = 0; i < sizeof bytes; i++) snprintf(key + 2 * i, 3, "%02x", bytes[i]);
    int fd = open(key_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0400);
    bool written = fd >= 0 && write_all(fd, key, KEY_SIZE);
    close_fd(&fd);
    return written;
}

char *attached_key(const char *folder) {
    struct stat status;
    int fd = use_folder(folder) ? open(key_path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC) : -1;
    bool is_own = fd >= 0 && fstat(fd, &status) == 0 && status.st_uid == geteuid();
    bool found = is_own && read(fd, key, KEY_SIZE) == KEY_SIZE;
    close_fd(&fd);
    return found ? key : NULL;
}

/* Names each file, so that no argument can make this remove anything of the container's. */
static bool remove_files(void) {
    return (unlink(key_path) == 0 || errno == ENOENT) && (unlink(program_path) == 0 || errno == ENOENT) &&
           (rmdir(own_folder) == 0 || errno == ENOENT);
}

static bool has_tag(pid_t pid) {
    char path[64], *entry = NULL;
    size_t capacity = 0;
    bool found = false;
    snprintf(path, sizeof path, "/proc/%d/environ", pid);
    FILE *variables = fopen(path, "re");
    while (variables && !found && getdelim(&entry, &capacity, '\0', variables) > 0) found = !strcmp(entry, tag);
    free(entry);
    if (variables) fclose(variables);
    return found;
}

static bool kill_tagged(void) {
    bool killed = false;
    DIR *proc = *tag ? opendir("/proc") : NULL;
    for (struct dirent *entry; proc && (entry = readdir(proc));) {
        pid_t pid = atoi(entry->d_name);
        killed |= pid > 0 && pid != getpid() && has_tag(pid) && kill(pid, SIGKILL) == 0;
    }
    if (proc) closedir(proc);
    return killed;
}

/* Older versions of gVisor have no subreapers, and give every orphan to the container's first process. */
static bool keep_track_of_orphans(void) {
    int is_subreaper = 0;
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) == 0 && prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper) == 0 && is_subreaper)
        return true;
    return sprintf(tag, "SANDYARD_ATTACHED=%s", own_folder) > 0 && putenv(tag) == 0;
}

/* Orphans would go to the container's first process, which may never reap them, or take their deaths for a crash. */
static void leave(void) {
    for (int round = 0; round < MAX_REAP_ROUNDS; round++) {
        process_tree_kill((struct process_tree){.subreaper = getpid()});
        bool had_orphans = kill_tagged();
        pid_t reaped;
        while ((reaped = waitpid(-1, NULL, WNOHANG)) > 0) continue;
        if (reaped < 0 && !had_orphans) break;
        usleep(REAP_PAUSE_US);
    }
    remove_files(); /* The server removes what this user may not. */
}

/* File workers inherit this handler. The status is 0 for the same reason that orphans are reaped. */
static void leave_at_exit(void) {
    if (getpid() != guest) return;
    leave();
    _exit(0);
}

static bool silence_stdio(void) {
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    bool ok = null >= 0;
    for (int fd = 0; ok && fd < 3; fd++) ok = dup2(null, fd) == fd;
    if (null > 2) close_fd(&null);
    return ok;
}

/* This process reaps the guest, and tidies up after one that was killed. The guest does not depend on it, since a
 * runtime may kill what it started once the stream closes. */
static _Noreturn void outlive_guest(void) {
    int status = 0;
    if (!silence_stdio()) _exit(1);
    while (waitpid(guest, &status, 0) < 0 && errno == EINTR) continue;
    if (WIFSIGNALED(status)) leave();
    _exit(0);
}

char *attached_start(const char *folder) {
    if (!use_folder(folder) || !make_key() || !keep_track_of_orphans()) return NULL;
    guest = fork();
    if (guest > 0) outlive_guest();
    if (guest < 0 || setsid() < 0 || atexit(leave_at_exit) != 0) return NULL;
    guest = getpid();
    user_keep_own_groups();
    return key;
}

bool attached_announce(void) {
    char own[PATH_MAX], user[USER_TEXT_SIZE];
    if (!getcwd(own, sizeof own) || strchr(own, '\n')) strcpy(own, "/");
    if (access(own, X_OK) < 0) strcpy(own, "/");
    user_name_own(user);
    return dprintf(STDOUT_FILENO, "sandyard: %s %s\n", user, own) > 0 && chdir("/") == 0 && silence_stdio();
}

void attached_turn(void) {
    if (!guest || connections_count() > 0) return;
    if ((access(key_path, F_OK) < 0 || access(program_path, F_OK) < 0) && errno == ENOENT) exit(0);
    loop_wake_within(CHECK_INTERVAL_MS);
}

bool attached_check(const char *folder) {
    bool runs = attached_key(folder) && listeners_reach(key);
    if (!runs && (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS)) return false;
    return dprintf(STDOUT_FILENO, "sandyard: %s %u\n", runs ? "running" : "absent", geteuid()) > 0;
}

bool attached_remove(const char *folder) {
    return use_folder(folder) && dprintf(STDOUT_FILENO, "sandyard: %s\n", remove_files() ? "removed" : "kept") > 0;
}
