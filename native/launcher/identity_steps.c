/* Implements the steps that decide who the sandbox is and what it may do. */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/system.h"
#include "plan.h"

/* map FILE TEXT: writes uid_map, gid_map or setgroups. */
static bool write_map(char **arguments) {
    char path[128];
    snprintf(path, sizeof path, "/proc/%d/%s", sandbox.pid, arguments[0]);
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    bool ok = fd >= 0 && write_all(fd, arguments[1], strlen(arguments[1]));
    close_fd(&fd);
    return ok;
}

/* map-with PROGRAM PLACE_FOR_THE_PID ARGUMENT...: runs newuidmap or newgidmap. */
static bool map_with_helper(char **arguments) {
    char pid[16];
    int status;
    snprintf(pid, sizeof pid, "%d", sandbox.pid);
    arguments[1] = pid;
    pid_t helper = fork();
    if (helper == 0) _exit(execv(arguments[0], arguments));
    if (helper < 0 || waitpid(helper, &status, 0) < 0) return false;
    errno = EPERM;
    return status == 0;
}

/* become-root */
static bool become_root(char **arguments) {
    (void)arguments;
    /* With a single ID mapped, the kernel forbids dropping groups. */
    if (setgroups(0, NULL) < 0 && errno != EPERM) return false;
    return setresgid(0, 0, 0) == 0 && setresuid(0, 0, 0) == 0;
}

/* join-user-namespace: gives the launcher power over the files of all the sandbox's users. */
static bool join_user_namespace(char **arguments) {
    (void)arguments;
    return setns(sandbox.user_namespace, CLONE_NEWUSER) == 0;
}

/* join-network-namespace */
static bool join_network_namespace(char **arguments) {
    (void)arguments;
    int process = (int)syscall(SYS_pidfd_open, sandbox.pid, 0);
    return process >= 0 && setns(process, CLONE_NEWNET) == 0;
}

/* become PROGRAM ARGUMENT...: replaces the launcher with that program. */
static bool become_program(char **arguments) { return execv(arguments[0], arguments) == 0; }

/* unshare CLONE_FLAGS */
static bool unshare_namespaces(char **arguments) { return unshare(atoi(arguments[0])) == 0; }

/* rlimit RESOURCE SOFT HARD: sets both limits, to no more than the present hard limit. -1 means no limit. */
static bool set_limit(char **arguments) {
    struct rlimit limit;
    if (syscall(SYS_prlimit64, 0, atoi(arguments[0]), NULL, &limit) < 0) return false;
    limit.rlim_max = MIN(limit.rlim_max, (rlim_t)atoll(arguments[2]));
    limit.rlim_cur = MIN(limit.rlim_max, (rlim_t)atoll(arguments[1]));
    return syscall(SYS_prlimit64, 0, atoi(arguments[0]), &limit, NULL) == 0;
}

/* no-new-privileges */
static bool forbid_new_privileges(char **arguments) {
    (void)arguments;
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0;
}

/* seccomp HEX: installs a BPF program. */
static bool install_filter(char **arguments) {
    size_t size;
    uint8_t *bytes = from_hex(arguments[0], &size);
    struct sock_fprog program = {(unsigned short)(size / sizeof(struct sock_filter)), (void *)bytes};
    bool ok = prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
    free(bytes);
    return ok;
}

static bool set_capabilities(uint64_t held, uint64_t inheritable) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    for (int half = 0; half < 2; half++) {
        uint32_t part = (uint32_t)(held >> 32 * half);
        sets[half] = (struct __user_cap_data_struct){part, part, (uint32_t)(inheritable >> 32 * half)};
    }
    return syscall(SYS_capset, &header, sets) == 0;
}

/* capabilities MASK [LENT]: keeps these, and permanently drops all others. The program that is run next also has the
 * LENT ones, which no process can regain once that has dropped them. */
static bool keep_capabilities(char **arguments) {
    uint64_t mask = strtoull(arguments[0], NULL, 10), lent = arguments[1] ? strtoull(arguments[1], NULL, 10) : 0;
    /* Only what is still in the bounding set can be made inheritable. */
    if (lent && !set_capabilities(mask | lent | 1U << CAP_SETPCAP, lent)) return false;
    for (unsigned long number = 0; number < 64; number++)
        if (!(mask >> number & 1) && prctl(PR_CAPBSET_DROP, number, 0, 0, 0) < 0 && errno != EINVAL) return false;
    return set_capabilities(mask | lent, lent);
}

/* The kernel forgets the parent-death signal when IDs change, so it is asked for last. If the launcher
 * died before that, the report pipe has lost its reader. */
static bool die_with_launcher(void) {
    struct pollfd report = {.fd = sandbox.report, .events = POLLOUT};
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || poll(&report, 1, 0) < 0) return false;
    errno = ESRCH;
    return !(report.revents & POLLERR);
}

/* exec SLOT COUNT SLOT... ARGUMENT...: runs the program in the first slot, with an empty environment
 * and the COUNT other slots as descriptors 0, 1, 2 and so on. */
static bool execute(char **arguments) {
    int fds[16];
    int count = atoi(arguments[1]);
    if (count < 0 || count + 2 > (int)COUNT(fds)) return fail_with(EINVAL);
    for (int i = 0; i < count; i++) {
        if (!arguments[2 + i]) return fail_with(EINVAL);
        fds[i] = slot_get(arguments[2 + i]);
    }
    fds[count] = slot_get(arguments[0]);
    fds[count + 1] = sandbox.report;
    if (!die_with_launcher() || !keep_only_fds(fds, count + 2)) return false;
    sandbox.report = count + 1;
    if (fcntl(count, F_SETFD, FD_CLOEXEC) < 0 || fcntl(sandbox.report, F_SETFD, FD_CLOEXEC) < 0) return false;
    return syscall(SYS_execveat, count, "", arguments + 2 + count, (char *[]){NULL}, AT_EMPTY_PATH) == 0;
}

const struct verb identity_verbs[] = {
    {"map", 2, write_map},
    {"map-with", 2, map_with_helper},
    {"become-root", 0, become_root},
    {"join-user-namespace", 0, join_user_namespace},
    {"join-network-namespace", 0, join_network_namespace},
    {"become", 1, become_program},
    {"unshare", 1, unshare_namespaces},
    {"rlimit", 3, set_limit},
    {"no-new-privileges", 0, forbid_new_privileges},
    {"seccomp", 1, install_filter},
    {"capabilities", 1, keep_capabilities},
    {"exec", 3, execute},
    {NULL, 0, NULL},
};
