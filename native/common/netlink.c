#include "netlink.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "system.h"

bool netlink_request(int protocol, const void *messages, size_t size) {
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, protocol);
    bool ok = fd >= 0 && send(fd, messages, size, 0) == (ssize_t)size;
    /* The kernel has done the work by now, and has answered only if that failed: a header, then the error. */
    int32_t answer[5] = {0};
    if (ok && recv(fd, answer, sizeof answer, MSG_DONTWAIT) > 0) {
        errno = -answer[4];
        ok = errno == EEXIST;
    }
    close_fd(&fd);
    return ok;
}

bool netlink_send(const char *protocol, const char *hex) {
    size_t size;
    uint8_t *messages = from_hex(hex, &size);
    bool ok = netlink_request(atoi(protocol), messages, size);
    free(messages);
    return ok;
}
