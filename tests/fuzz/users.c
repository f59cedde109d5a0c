/* Parses /etc/passwd and /etc/group, which the workload can write. It replaces them, so run it only in a sandbox. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "../../native/common/system.h"
#include "../../native/guest/user.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const paths[] = {"/etc/passwd", "/etc/group"}, *const specs[] = {"", "a", "0", "a:g", "root:1"};
    for (size_t i = 0; i < COUNT(paths); i++) {
        int fd = open(paths[i], O_WRONLY);
        if (!write_all(fd, data, size) || ftruncate(fd, (off_t)size) < 0 || close(fd) < 0) abort();
    }
    struct user user;
    for (size_t i = 0; i < COUNT(specs); i++)
        if (user_find(specs[i], &user) && user.group_count > COUNT(user.groups)) abort();
    return 0;
}
