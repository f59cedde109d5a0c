#include "plan.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/system.h"

enum { MAX_WORDS = 512, MAX_SLOTS = 512 };

struct sandbox sandbox = {.report = STDOUT_FILENO, .user_namespace = -1};

static char *text;
static size_t text_size;

static struct slot {
    const char *name;
    int fd;
} slots[MAX_SLOTS];
static size_t slot_count;

/* Returns the number of words of the step at *offset, 0 at the end, and -1 for a broken plan. */
static int next_step(size_t *offset, char *words[MAX_WORDS + 1]) {
    if (*offset >= text_size) return -1;
    int count = atoi(text + *offset);
    if (count < 0 || count == 1 || count > MAX_WORDS) return -1;
    for (int i = 0; i <= count; i++) {
        *offset += strlen(text + *offset) + 1;
        if (i < count && *offset >= text_size) return -1;
        words[i] = i < count ? text + *offset : NULL;
    }
    return count;
}

static step *find_step(const char *name, size_t arguments) {
    if (*name == '?') name++;
    const struct verb *tables[] = {basic_verbs, mount_verbs, identity_verbs, remote_verbs, tree_verbs, stack_verbs};
    for (size_t i = 0; i < COUNT(tables); i++)
        for (const struct verb *verb = tables[i]; verb->name; verb++)
            if (!strcmp(verb->name, name) && arguments >= verb->min_arguments) return verb->run;
    return NULL;
}

bool plan_read(int fd) {
    text = allocate(MAX_PLAN_BYTES + 1);
    for (ssize_t size; (size = read(fd, text + text_size, MAX_PLAN_BYTES - text_size)) != 0; text_size += (size_t)size)
        if (size < 0) return false;
    /* All of it is checked before any of it runs. */
    char *words[MAX_WORDS + 1];
    size_t offset = 0;
    int count;
    errno = EINVAL;
    while ((count = next_step(&offset, words)) > 0)
        if (!find_step(words[1], (size_t)count - 2)) return false;
    return count == 0;
}

void report_failure(const char *what) { dprintf(sandbox.report, "failed %d %s\n", errno, what); }

static void report_step(char **words) {
    char description[512] = "";
    int cause = errno;
    for (size_t length = 0; *words && length < sizeof description; words++)
        length +=
            (size_t)snprintf(description + length, sizeof description - length, "%s%.150s", length ? " " : "", *words);
    for (char *newline; (newline = strchr(description, '\n'));) *newline = ' ';
    errno = cause;
    report_failure(description);
}

bool plan_run(enum phase phase) {
    char *words[MAX_WORDS + 1];
    bool ok = true;
    size_t offset = 0;
    while (phase == AFTER ? !sandbox.kept : ok) {
        int count = next_step(&offset, words);
        if (count <= 0) break;
        if (*words[0] != (char)phase) continue;
        step *run = find_step(words[1], (size_t)count - 2);
        if (run(words + 2) || *words[1] == '?') continue;
        report_step(words + 1);
        ok = false;
    }
    return ok;
}

static struct slot *find_slot(const char *name) {
    for (size_t i = 0; i < slot_count; i++)
        if (!strcmp(slots[i].name, name)) return &slots[i];
    return NULL;
}

bool slot_set(const char *name, int fd) {
    if (fd < 0) return false;
    struct slot *slot = find_slot(name);
    if (!slot && slot_count == MAX_SLOTS) {
        close_fd(&fd);
        errno = EMFILE;
        return false;
    }
    if (slot) close_fd(&slot->fd);
    else slot = &slots[slot_count++];
    *slot = (struct slot){name, fd};
    return true;
}

int slot_get(const char *name) {
    struct slot *slot = find_slot(name);
    return slot ? slot->fd : -1;
}

void slot_close(const char *name) {
    struct slot *slot = find_slot(name);
    if (slot) close_fd(&slot->fd);
}

void slots_close_all_but(const char *kept) {
    for (size_t i = 0; i < slot_count; i++)
        if (strcmp(slots[i].name, kept) != 0) close_fd(&slots[i].fd);
}
