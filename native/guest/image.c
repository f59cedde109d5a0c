#include "image.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/system.h"
#include "user.h"

static bool prepare_enabled;

void image_make_folders(const char *workdir, const char *owner) {
    struct user user;
    if (!user_find(owner, &user)) {
        fprintf(stderr, "the image's USER is '%s', which is not in its /etc/passwd or /etc/group\n", owner);
        exit(EXIT_BAD_IMAGE);
    }
    struct stat status;
    /* An image that states no WORKDIR may still have this folder, or a volume on it. */
    bool needs_chown = stat(workdir, &status) < 0 ||
                       (user.uid && !strcmp(workdir, "/workspace") && !status.st_uid && !(status.st_mode & S_IWOTH));
    if (!make_folders(workdir, 0755) || (needs_chown && chown(workdir, user.uid, user.gid) < 0 && errno != EROFS)) {
        if (errno == EINVAL) {
            fprintf(stderr, "the image's USER is '%s', and this backend has only IDs up to 65535\n", owner);
            exit(EXIT_BAD_IMAGE);
        }
        fprintf(stderr, "the image's working folder '%s' cannot be made: %s\n", workdir, strerror(errno));
        exit(errno == ENOSPC || errno == EDQUOT ? 1 : EXIT_BAD_IMAGE);
    }
    if (mkdir("/tmp", 0755) == 0 && chmod("/tmp", 01777) < 0) {
        perror("sandyard-guest: /tmp");
        exit(1);
    }
}

static bool may_hold_files(const char *path) {
    DIR *folder = opendir(path);
    if (!folder) return errno != ENOENT;
    struct dirent *entry;
    while ((entry = readdir(folder)) && is_dot_or_dot_dot(entry->d_name)) continue;
    closedir(folder);
    return entry != NULL;
}

bool image_describe(const char *path) {
    char folder[PATH_MAX], owner[USER_TEXT_SIZE];
    user_name_own(owner);
    FILE *file = getcwd(folder, sizeof folder) ? fopen(path, "we") : NULL;
    return file && fprintf(file, "%s\n%d\n%s", owner, may_hold_files("/workspace"), folder) > 0 && fclose(file) == 0;
}

void image_enable_prepare(void) { prepare_enabled = true; }

/* The runtime adds the HOME of whoever it starts, which is root, if the image states none. */
static void put_environment(struct buffer *answer) {
    struct user root;
    const char *home = getenv("HOME");
    if (home && user_find("0", &root) && !strcmp(home, root.home)) unsetenv("HOME");
    for (char **entry = environ; *entry; entry++) put_text(answer, *entry);
}

void open_prepare(struct channel *channel, struct reader *request) {
    const char *workdir = take_text(request);
    const char *owner = take_text(request);
    if (request->bad || !prepare_enabled) {
        channel_fail(channel, SUBJECT_REQUEST, EINVAL);
        return;
    }
    image_make_folders(workdir, owner);
    files_changed = false;
    struct buffer answer = {0};
    put_environment(&answer);
    if (buffer_size(&answer) > MAX_PAYLOAD) {
        fprintf(stderr, "the image's ENV takes more than %d bytes\n", MAX_PAYLOAD);
        exit(EXIT_BAD_IMAGE);
    }
    channel_send(channel, FRAME_DONE, buffer_bytes(&answer), buffer_size(&answer));
    buffer_free(&answer);
}
