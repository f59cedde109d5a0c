#include "pod.h"

#include <errno.h>
#include <linux/capability.h>
#include <net/if.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/system.h"

static bool only_loopback_is_up(bool make_it_so) {
    struct if_nameindex *all = if_nameindex();
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool ok = all && fd >= 0;
    for (struct if_nameindex *one = all; ok && one->if_name; one++) {
        struct ifreq link = {0};
        snprintf(link.ifr_name, sizeof link.ifr_name, "%s", one->if_name);
        ok = ioctl(fd, SIOCGIFFLAGS, &link) == 0;
        if (!ok || link.ifr_flags & IFF_LOOPBACK || !(link.ifr_flags & IFF_UP)) continue;
        link.ifr_flags &= (short)~IFF_UP;
        errno = EISCONN;
        ok = make_it_so && ioctl(fd, SIOCSIFFLAGS, &link) == 0;
    }
    close_fd(&fd);
    if (all) if_freenameindex(all);
    return ok;
}

/* If a webhook has put the pod on its node's network, this would cut the node off. */
bool pod_cut_off(void) {
    const char *ours = getenv("SANDYARD_GUEST_POD"), *nodes = getenv("SANDYARD_GUEST_NODE");
    if (getpid() != 1 || !ours || !nodes || !*ours || !*nodes || !strcmp(ours, nodes)) return errno = EINVAL, false;
    return only_loopback_is_up(true);
}

/* A helper that the runtime starts still has both. So the workload, with fewer, can never look into one. */
static bool drop_powers(void) {
    const uint32_t dropped = 1U << CAP_NET_ADMIN | 1U << CAP_SETPCAP;
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    if (prctl(PR_CAPBSET_DROP, CAP_NET_ADMIN, 0, 0, 0) < 0 || prctl(PR_CAPBSET_DROP, CAP_SETPCAP, 0, 0, 0) < 0 ||
        syscall(SYS_capget, &header, sets) < 0)
        return false;
    sets[0].effective &= ~dropped, sets[0].permitted &= ~dropped, sets[0].inheritable &= ~dropped;
    return syscall(SYS_capset, &header, sets) == 0;
}

/* Only the kernel can write SI_USER, and only a sender outside our namespace has no PID. */
static void end_if_from_outside(int number, siginfo_t *sender, void *unused) {
    (void)unused;
    if (sender->si_code == SI_USER && sender->si_pid == 0) _exit(128 + number);
}

bool pod_setup(void) {
    struct sigaction ending = {.sa_sigaction = end_if_from_outside, .sa_flags = SA_SIGINFO | SA_RESTART};
    if (getpid() != 1) return errno = EINVAL, false; /* or our end would not be the workload's */
    return only_loopback_is_up(false) && drop_powers() && sigaction(SIGTERM, &ending, NULL) == 0;
}
