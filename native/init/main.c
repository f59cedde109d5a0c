/* This is the first process of a microVM. It prepares the machine, runs the launcher there when the server says so, and
 * joins the serial ports to the launcher's and the guest's sockets. The machine ends with the launcher.
 * The sandbox lives inside that launcher, so its root cannot reach the serial ports or the disks.
 *
 * On the host, `--tsc-khz` prints the rate of the time-stamp counter, which an emulated kernel cannot measure well. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "../common/system.h"
#include "machine.h"
#include "port.h"

enum { RECHECK_MS = 250 };

struct reading {
    double ticks, milliseconds;
};

/* Returns the quickest of several readings, since any one may be interrupted. */
static struct reading read_clocks(void) {
    struct reading best = {0};
    uint64_t shortest = UINT64_MAX;
    for (int i = 0; i < 100; i++) {
        struct timespec now;
        uint64_t before = __builtin_ia32_rdtsc();
        clock_gettime(CLOCK_MONOTONIC, &now);
        uint64_t took = __builtin_ia32_rdtsc() - before;
        if (took >= shortest) continue;
        shortest = took;
        best = (struct reading){(double)before, (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6};
    }
    return best;
}

static int print_tsc_rate(void) {
    struct reading first = read_clocks();
    usleep(100000);
    struct reading last = read_clocks();
    return printf("%.0f\n", (last.ticks - first.ticks) / (last.milliseconds - first.milliseconds)) < 0;
}

static int watch_children(void) {
    sigset_t children;
    if (sigemptyset(&children) < 0 || sigaddset(&children, SIGCHLD) < 0 || sigprocmask(SIG_BLOCK, &children, NULL) < 0)
        die("signals");
    int events = epoll_create1(EPOLL_CLOEXEC);
    int signals = signalfd(-1, &children, SFD_CLOEXEC);
    if (epoll_ctl(events, EPOLL_CTL_ADD, signals, &(struct epoll_event){.events = EPOLLIN | EPOLLET}) < 0) die("epoll");
    return events;
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "--tsc-khz")) return print_tsc_rate();
    if (getpid() != 1 || access("/launcher", X_OK) < 0) {
        fputs("sandyard-init: this runs only as the first process of a microVM\n", stderr);
        return 2;
    }
    static struct port ports[2];
    machine_prepare();
    int events = watch_children();
    for (size_t i = 0; i < COUNT(ports); i++)
        if (!port_open(&ports[i], (int)i + 1, events)) die("the virtio serial ports");

    for (bool ended = false;;) {
        bool moved = false, lacks_server = false;
        for (size_t i = 0; i < COUNT(ports); i++) {
            if (port_turn(&ports[i], events)) moved = true;
            if (ports[i].no_server_since) lacks_server = true;
        }
        if (moved) continue;
        if (ended) machine_end();
        struct epoll_event ready[8];
        ended = sandbox_has_ended();
        if (!ended) epoll_wait(events, ready, COUNT(ready), lacks_server ? RECHECK_MS : -1);
    }
}
