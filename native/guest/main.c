/* The guest is process 1 of a sandbox. It runs commands, keeps their output and moves files. docs/protocol.md lists its
 * arguments. */
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/filling.h"
#include "../common/folders.h"
#include "../common/netlink.h"
#include "../common/system.h"
#include "attached.h"
#include "console.h"
#include "disk_watch.h"
#include "dns.h"
#include "hub.h"
#include "image.h"
#include "lifetime.h"
#include "listeners.h"
#include "loop.h"
#include "memory_watch.h"
#include "operations.h"
#include "pause.h"
#include "pod.h"
#include "process.h"
#include "relay.h"
#include "results.h"
#include "spawn.h"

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

/* Opens an argument that is a path, or else reads it as a descriptor's number. */
static int descriptor(const char *text) { return *text == '/' ? open(text, O_RDONLY | O_CLOEXEC) : atoi(text); }

/* Sets the soft and hard limits, to no more than the present hard limit, which a container may not raise. */
static bool limit_open_files(rlim_t wanted) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0) return false;
    if (wanted > limit.rlim_max) wanted = limit.rlim_max;
    return setrlimit(RLIMIT_NOFILE, &(struct rlimit){wanted, wanted}) == 0;
}

/* Drops the capabilities that the launcher has lent for the set-up, which are the inheritable ones. */
static bool return_lent_capabilities(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    if (syscall(SYS_capget, &header, sets) < 0) return false;
    for (size_t half = 0; half < COUNT(sets); half++) {
        uint32_t kept = sets[half].permitted & ~sets[half].inheritable;
        sets[half] = (struct __user_cap_data_struct){kept, kept, 0};
    }
    return syscall(SYS_capset, &header, sets) == 0;
}

/* A node makes a pod's folders open to all, which Docker's volumes are not. Pods that share one take turns. */
static bool fill_volume(const char *mount, const char *path) {
    struct stat status;
    int volume = open(mount, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool ok = volume >= 0 && flock(volume, LOCK_EX) == 0 && fstat(volume, &status) == 0 &&
              (status.st_uid || (status.st_mode & 07777) != 0777 || fchmod(volume, 0755) == 0) &&
              fill_if_empty(volume, path);
    close_fd(&volume);
    return ok;
}

int main(int argc, char **argv) {
    /* This must come first, since it shuts other processes out of the guest's memory and descriptors. */
    if (prctl(PR_SET_DUMPABLE, 0) < 0 || prctl(PR_SET_NAME, "sandyard-guest") < 0) die("prctl");
    char *key = getenv("SANDYARD_GUEST_KEY");
    if ((argc == 2 || argc == 3) && !strcmp(argv[1], "--join")) {
        if (!listeners_join(argc == 3 ? attached_key(argv[2]) : key)) die("--join");
        return 0;
    }
    if (argc == 3 && !strcmp(argv[1], "--check")) {
        if (!attached_check(argv[2])) die("--check");
        return 0;
    }
    if (argc == 3 && !strcmp(argv[1], "--remove")) {
        if (!attached_remove(argv[2])) die("--remove");
        return 0;
    }
    if (argc == 3 && !strcmp(argv[1], "--describe")) {
        if (!image_describe(argv[2])) die("--describe");
        return 0;
    }
    if (argc > 1 && !strcmp(argv[1], "--fill")) {
        for (int i = 2; i + 1 < argc; i += 2)
            if (!fill_volume(argv[i], argv[i + 1])) die(argv[i + 1]);
        return 0;
    }
    if (argc == 2 && !strcmp(argv[1], "--hub")) {
        hub_wait();
        return 0;
    }

    int first = 1;
    bool cuts_off = argc > 1 && !strcmp(argv[1], "--cut-off");
    if (cuts_off && !pod_isolate_network()) die("taking the pod's network down");
    if (cuts_off || (argc > 1 && !strcmp(argv[1], "--netlink"))) {
        for (first = 2; first + 1 < argc && *argv[first] != '-'; first += 2)
            if (!netlink_send(argv[first], argv[first + 1])) die("netlink");
        if (first + 1 >= argc) return 0;
    }

    bool is_attached = argc > 2 && !strcmp(argv[1], "--attach");
    if (is_attached && !(key = attached_start(argv[2]))) die("--attach");
    if (is_attached) spawn_inherit_environment();

    bool relays = false, is_pod = false, has_borrowed = false;
    int listener = -1, logs = -1, oom_counter = -1;
    const char *workdir = NULL, *owner = "", *results = NULL, *names = NULL;
    uint64_t results_output = 32 << 20;
    for (int i = first; i + 1 < argc; i += 2) {
        const char *name = argv[i], *value = argv[i + 1];
        if (!strcmp(name, "--listen")) listener = atoi(value);
        if (!strcmp(name, "--logs")) logs = descriptor(value);
        if (!strcmp(name, "--oom-counter") && oom_counter < 0) oom_counter = descriptor(value);
        if (!strcmp(name, "--workdir")) workdir = value;
        if (!strcmp(name, "--relay")) relays = atoi(value);
        if (!strcmp(name, "--names")) dns_add_names(names = value);
        if (!strcmp(name, "--capabilities")) spawn_keep_capabilities(strtoull(value, NULL, 10));
        if (!strcmp(name, "--ulimit") && !spawn_set_limit(value)) die(name);
        if (!strcmp(name, "--hosts") && !pod_write_hosts(value)) die(name);
        if (!strcmp(name, "--pod")) is_pod = atoi(value);
        if (!strcmp(name, "--borrowed")) has_borrowed = atoi(value);
        if (!strcmp(name, "--owner")) owner = value;
        if (!strcmp(name, "--results")) results = value;
        if (!strcmp(name, "--results-output")) results_output = strtoull(value, NULL, 10);
        if (!strcmp(name, "--console") && !console_setup(value)) die(name);
        if (!strcmp(name, "--lifetime") && !lifetime_setup(strtoull(value, NULL, 10))) die(name);
        if (!strcmp(name, "--open-files") && !limit_open_files(strtoull(value, NULL, 10))) die(name);
        disk_watch_option(name, value);
        memory_watch_option(name, value);
    }
    /* Commands inherit signal dispositions. The two that the guest ignores are reset for each command. */
    for (int number = 1; number < NSIG; number++) signal(number, SIG_DFL);
    if (signal(SIGPIPE, SIG_IGN) == SIG_ERR || signal(SIGXFSZ, SIG_IGN) == SIG_ERR) die("signal");
    if (is_pod && !(spawn_withhold_capabilities() && pod_setup())) die("shutting the pod in");
    if (is_pod) image_enable_prepare();
    if (!processes_setup(oom_counter)) die("setting up");
    /* A core limit of exactly 1 also keeps the kernel from piping a dump to the host's crash handler. Setting it fails
     * if the hard limit is 0. */
    if (setrlimit(RLIMIT_CORE, &(struct rlimit){1, 1}) < 0 && errno != EPERM) die("setrlimit");
    umask(022);
    if (workdir && *workdir) image_make_folders(workdir, owner);
    if (relays) relay_setup(names != NULL);
    files_changed = false;
    logs_setup(logs);
    results_setup(results, results_output);
    disk_watch_setup();
    if (has_borrowed && !return_lent_capabilities()) die("dropping capabilities");
    connections_setup(new_boot_id(), open_operation);
    bool reachable;
    if (listener >= 0) reachable = listeners_use_socket(listener);
    else reachable = listeners_accept_joins(key) && (is_pod || is_attached || listeners_use_stdio());
    if (!reachable) die("opening the way in");
    if (is_attached && !attached_announce()) die("--attach");
    if (key) memset(key, 0, strlen(key));
    /* The arguments would flood the output of `ps`. */
    for (int i = 1; is_pod && i < argc; i++) memset(argv[i], 0, strlen(argv[i]));

    for (;;) {
        lifetime_turn();
        processes_turn();
        pause_turn();
        bool had_server = connections_count() > 0;
        connections_turn();
        if (had_server && connections_count() == 0) {
            processes_note_server_gone();
            results_note_server_gone();
        }
        relay_turn();
        listeners_turn();
        attached_turn();
        disk_watch_turn();
        memory_watch_turn();
        loop_wait();
    }
}
