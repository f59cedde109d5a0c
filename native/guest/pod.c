#include "pod.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/capability.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/netlink.h"
#include "../common/system.h"
#include "protocol.h"

static bool delete_link(unsigned index) {
    struct {
        struct nlmsghdr header;
        struct ifinfomsg link;
    } request = {
        .header = {.nlmsg_len = sizeof request, .nlmsg_type = RTM_DELLINK, .nlmsg_flags = NLM_F_REQUEST},
        .link = {.ifi_index = (int)index},
    };
    return netlink_request(NETLINK_ROUTE, &request, sizeof request);
}

/* Interfaces with a number of `first_exempt` or more do not count. */
static bool only_loopback_is_up(bool take_down, unsigned first_exempt) {
    struct if_nameindex *all = if_nameindex();
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool ok = all && fd >= 0;
    for (struct if_nameindex *one = all; ok && one->if_name; one++) {
        struct ifreq link = {0};
        if (one->if_index >= first_exempt) continue;
        snprintf(link.ifr_name, sizeof link.ifr_name, "%s", one->if_name);
        ok = ioctl(fd, SIOCGIFFLAGS, &link) == 0;
        if (!ok && take_down && errno == ENODEV) { /* It was deleted with the other end of its pair. */
            ok = true;
            continue;
        }
        if (!ok || link.ifr_flags & IFF_LOOPBACK || !(link.ifr_flags & IFF_UP)) continue;
        link.ifr_flags &= (short)~IFF_UP;
        errno = EISCONN;
        /* gVisor's interfaces are always up, but they can be deleted. */
        ok = take_down && (ioctl(fd, SIOCSIFFLAGS, &link) == 0 || delete_link(one->if_index));
    }
    close_fd(&fd);
    if (all) if_freenameindex(all);
    return ok;
}

/* If a webhook has put the pod on its node's network, this would cut the node off. */
bool pod_isolate_network(void) {
    const char *ours = getenv("SANDYARD_GUEST_POD");
    const char *nodes = getenv("SANDYARD_GUEST_NODE");
    if (getpid() != 1 || !ours || !nodes || !*ours || !*nodes || !strcmp(ours, nodes)) return fail_with(EINVAL);
    return only_loopback_is_up(true, UINT_MAX) && only_loopback_is_up(false, UINT_MAX);
}

/* Drops NET_ADMIN and SETPCAP. A helper that the runtime starts still has both, so the workload, which has fewer
 * capabilities, can never trace one. */
static bool drop_capabilities(void) {
    const uint32_t dropped = 1U << CAP_NET_ADMIN | 1U << CAP_SETPCAP;
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    if (prctl(PR_CAPBSET_DROP, CAP_NET_ADMIN, 0, 0, 0) < 0 || prctl(PR_CAPBSET_DROP, CAP_SETPCAP, 0, 0, 0) < 0 ||
        syscall(SYS_capget, &header, sets) < 0)
        return false;
    sets[0].effective &= ~dropped;
    sets[0].permitted &= ~dropped;
    sets[0].inheritable &= ~dropped;
    return syscall(SYS_capset, &header, sets) == 0;
}

bool pod_setup(void) {
    if (getpid() != 1) return fail_with(EINVAL); /* Only the exit of process 1 ends the workload too. */
    return only_loopback_is_up(false, FIRST_RELAYED_LINK) && drop_capabilities();
}

/* The file is a mount, and so cannot be replaced. */
bool pod_write_hosts(const char *text) {
    int fd = open("/etc/hosts", O_WRONLY | O_TRUNC | O_NONBLOCK | O_CLOEXEC);
    bool ok = fd >= 0 && write_all(fd, text, strlen(text));
    close_fd(&fd);
    return ok;
}
