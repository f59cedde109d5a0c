#include "netlink.h"

#include <errno.h>
#include <linux/rtnetlink.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "system.h"

bool netlink_exchange(int fd, const void *messages, size_t size) {
    /* With the kernel's address stated, the sender's rights count, and not those of whoever made the socket. */
    const struct sockaddr_nl kernel = {.nl_family = AF_NETLINK};
    if (sendto(fd, messages, size, 0, (const struct sockaddr *)&kernel, sizeof kernel) != (ssize_t)size) return false;
    /* The kernel has done the work by now, and has answered only if that failed. */
    struct {
        struct nlmsghdr header;
        struct nlmsgerr failure;
    } answer = {0};
    if (recv(fd, &answer, sizeof answer, MSG_DONTWAIT) <= 0) return true;
    errno = -answer.failure.error;
    return errno == (answer.failure.msg.nlmsg_type == RTM_DELLINK ? ENODEV : EEXIST);
}

bool netlink_request(int protocol, const void *messages, size_t size) {
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, protocol);
    bool ok = fd >= 0 && netlink_exchange(fd, messages, size);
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
