#include "filling.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "system.h"

enum { MAX_DEPTH = 255 };

/* An owner that the sandbox does not have is passed over, as it is when an image is unpacked. */
static bool copy_metadata(int folder, const char *name, const struct stat *like) {
    const struct timespec times[] = {like->st_atim, like->st_mtim};
    return (fchownat(folder, name, like->st_uid, like->st_gid, AT_SYMLINK_NOFOLLOW) == 0 || errno == EINVAL) &&
           (S_ISLNK(like->st_mode) || fchmodat(folder, name, like->st_mode & 07777, 0) == 0) &&
           utimensat(folder, name, times, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool copy_file(int from, int to, const char *name) {
    int source = openat(from, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    int target = source < 0 ? -1 : openat(to, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    ssize_t sent = -1;
    while (target >= 0 && (sent = sendfile(target, source, NULL, 1 << 30)) > 0) {}
    close_fd(&source);
    close_fd(&target);
    return sent == 0;
}

static bool copy_link(int from, int to, const char *name) {
    char target[PATH_MAX + 1] = "";
    return readlinkat(from, name, target, PATH_MAX) > 0 && symlinkat(target, to, name) == 0;
}

static DIR *list_folder(int parent, const char *name, int flags) {
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing) close_fd(&fd);
    return listing;
}

static bool copy_contents(DIR *listing, int to, int depth);

static bool copy_folder(int from, int to, const char *name, int depth) {
    if (depth == MAX_DEPTH) return fail_with(ELOOP);
    DIR *listing = mkdirat(to, name, 0700) < 0 ? NULL : list_folder(from, name, O_NOFOLLOW);
    int target = listing ? openat(to, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC) : -1;
    bool ok = target >= 0 && copy_contents(listing, target, depth + 1);
    close_fd(&target);
    if (listing) closedir(listing);
    return ok;
}

static bool copy_contents(DIR *listing, int to, int depth) {
    int from = dirfd(listing);
    for (struct dirent *entry; (entry = next_entry(listing));) {
        const char *name = entry->d_name;
        struct stat status;
        if (is_dot_or_dot_dot(name)) continue;
        if (fstatat(from, name, &status, AT_SYMLINK_NOFOLLOW) < 0) return false;
        bool made;
        if (S_ISDIR(status.st_mode)) made = copy_folder(from, to, name, depth);
        else if (S_ISREG(status.st_mode)) made = copy_file(from, to, name);
        else if (S_ISLNK(status.st_mode)) made = copy_link(from, to, name);
        else if (S_ISFIFO(status.st_mode)) made = mkfifoat(to, name, 0600) == 0;
        else continue;
        if (!made || !copy_metadata(to, name, &status)) return false;
    }
    return errno == 0;
}

static bool is_empty(int folder) {
    DIR *listing = list_folder(folder, ".", 0);
    struct dirent *entry = NULL;
    while (listing && (entry = next_entry(listing)) && is_dot_or_dot_dot(entry->d_name)) {}
    if (listing) closedir(listing);
    return listing && !entry;
}

bool fill_if_empty(int volume, const char *path) {
    struct stat status;
    DIR *listing = is_empty(volume) ? list_folder(AT_FDCWD, path, 0) : NULL;
    bool ok = !listing || (fstat(dirfd(listing), &status) == 0 && copy_contents(listing, volume, 0) &&
                           copy_metadata(volume, ".", &status));
    if (listing) closedir(listing);
    return ok;
}
