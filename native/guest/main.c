/* The guest: process 1 of a sandbox. It runs commands, keeps their output and moves files.
 * docs/protocol.md lists its arguments. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/netlink.h"
#include "../common/system.h"
#include "doors.h"
#include "image.h"
#include "lifetime.h"
#include "loop.h"
#include "operations.h"
#include "pause.h"
#include "pod.h"
#include "process.h"
#include "relay.h"

static _Noreturn void die(const char *what) {
    fprintf(stderr, "sandyard-guest: %s: %s\n", what, strerror(errno));
    exit(1);
}

static const char *new_boot_id(void) {
    static char text[33];
    uint8_t bytes[16];
    if (getrandom(bytes, sizeof bytes, 0) != (ssize_t)sizeof bytes) die("getrandom");
    for (size_t i = 0; i < sizeof bytes; i++) snprintf(text + 2 * i, 3, "%02x", bytes[i]);
    return text;
}

/* A number is a descriptor. */
static int descriptor(const char *text) { return *text == '/' ? open(text, O_RDONLY | O_CLOEXEC) : atoi(text); }

int main(int argc, char **argv) {
    /* Before anything else runs: this shuts other processes out of our memory and descriptors. */
    if (prctl(PR_SET_DUMPABLE, 0) < 0 || prctl(PR_SET_NAME, "sandyard-guest") < 0) die("prctl");
    char *key = getenv("SANDYARD_GUEST_KEY");
    if (argc == 2 && !strcmp(argv[1], "--join")) return doors_hand_over(key) ? 0 : (die("--join"), 1);

    if (argc == 3 && !strcmp(argv[1], "--describe")) return image_describe(argv[2]) ? 0 : (die("--describe"), 1);

    int first = 1;
    bool cuts_off = argc > 1 && !strcmp(argv[1], "--cut-off");
    if (cuts_off && !pod_cut_off()) die("taking the pod's network down");
    if (cuts_off || (argc > 1 && !strcmp(argv[1], "--netlink"))) {
        for (first = 2; first + 1 < argc && *argv[first] != '-'; first += 2)
            if (!netlink_send(argv[first], argv[first + 1])) die("netlink");
        if (first + 1 >= argc) return 0;
    }

    bool relays = false, is_pod = false;
    int listener = -1, logs = -1, oom_counter = -1;
    const char *workdir = NULL, *owner = "";
    for (int i = first; i + 1 < argc; i += 2) {
        const char *name = argv[i], *value = argv[i + 1];
        if (!strcmp(name, "--listen")) listener = atoi(value);
        if (!strcmp(name, "--logs")) logs = descriptor(value);
        if (!strcmp(name, "--oom-counter") && oom_counter < 0) oom_counter = descriptor(value);
        if (!strcmp(name, "--workdir")) workdir = value;
        if (!strcmp(name, "--relay")) relays = atoi(value);
        if (!strcmp(name, "--pod")) is_pod = atoi(value);
        if (!strcmp(name, "--owner")) owner = value;
        if (!strcmp(name, "--lifetime") && !lifetime_setup(strtoull(value, NULL, 10))) die(name);
    }
    /* Commands inherit these. The two that we ignore are reset for each. */
    for (int number = 1; number < NSIG; number++) signal(number, SIG_DFL);
    if (signal(SIGPIPE, SIG_IGN) == SIG_ERR || signal(SIGXFSZ, SIG_IGN) == SIG_ERR) die("signal");
    if (is_pod && !pod_setup()) die("shutting the pod in");
    if (is_pod) image_await_settings();
    if (!processes_setup(oom_counter)) die("setting up");
    /* Exactly 1 also keeps the kernel from piping a dump to the host's crash handler. It fails below a hard 0. */
    if (setrlimit(RLIMIT_CORE, &(struct rlimit){1, 1}) < 0 && errno != EPERM) die("setrlimit");
    umask(022);
    if (workdir && *workdir) image_furnish(workdir, owner);
    if (relays) relay_setup();
    files_changed = false;
    logs_setup(logs);
    connections_setup(new_boot_id(), open_operation);
    if (!(listener >= 0 ? doors_listen(listener) : doors_open_mailbox(key) && (is_pod || doors_use_streams())))
        die("opening the way in");
    if (key) memset(key, 0, strlen(key));
    for (int i = 1; is_pod && i < argc; i++) memset(argv[i], 0, strlen(argv[i])); /* they would flood `ps` */

    for (;;) {
        lifetime_turn();
        processes_turn();
        pause_turn();
        connections_turn();
        relay_turn();
        doors_turn();
        loop_wait();
    }
}
