/* The launcher carries out the plan on its standard input, and stays outside as the sandbox's parent.
 *
 * It prints "ready DEADLINE" or "failed ERRNO STEP". When the sandbox has ended, it writes
 * "REASON TIME WAIT_STATUS" to the file `ended` in its working folder and runs the plan's last phase.
 * If a signal has ended it, it first makes the file `keep` there, at which that phase stops.
 * Descriptors that it inherits, such as locks, stay open until it exits.
 *
 * multiplexer.h describes its two flags. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/descendants.h"
#include "../common/system.h"
#include "multiplexer.h"
#include "plan.h"
#include "supervise.h"

static bool failed(const char *what) {
    report_failure(what);
    return false;
}

static _Noreturn void die(const char *what) {
    report_failure(what);
    exit(1);
}

static int catch_signals(void) {
    sigset_t signals;
    if (signal(SIGPIPE, SIG_IGN) == SIG_ERR || signal(SIGCHLD, SIG_DFL) == SIG_ERR || sigemptyset(&signals) < 0)
        return -1;
    const int caught[] = {SIGCHLD, SIGTERM, SIGINT, SIGHUP};
    for (size_t i = 0; i < COUNT(caught); i++)
        if (sigaddset(&signals, caught[i]) < 0) return -1;
    return sigprocmask(SIG_SETMASK, &signals, NULL) < 0 ? -1 : signalfd(-1, &signals, SFD_CLOEXEC);
}

static _Noreturn void run_sandbox_child(int go[2], int report[2]) {
    char byte;
    close_fd(&go[1]);
    close_fd(&report[0]);
    sandbox.report = report[1];
    _exit(read(go[0], &byte, 1) == 1 && plan_run(INSIDE) ? 0 : 1);
}

/* Waits for the report pipe, which closes with no message when the last step has started the guest. */
static bool await_start(int report) {
    char line[1024];
    struct pollfd started = {.fd = report, .events = POLLIN};
    errno = ETIMEDOUT;
    if (poll(&started, 1, (int)MIN(sandbox.startup_ms, INT32_MAX)) <= 0) return failed("waiting for the sandbox");
    ssize_t size = read(report, line, sizeof line);
    if (size < 0) return failed("waiting for the sandbox");
    if (size > 0) dprintf(sandbox.report, "%.*s", (int)size, line);
    return size == 0;
}

static bool start(void) {
    int go[2], report[2];
    char path[64];
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) < 0) return failed("prctl");
    if (pipe2(go, O_CLOEXEC) < 0 || pipe2(report, O_CLOEXEC) < 0) return failed("pipe");
    sandbox.pid = (pid_t)syscall(SYS_clone, sandbox.namespaces | SIGCHLD, NULL, NULL, NULL, NULL);
    if (sandbox.pid < 0) return failed("clone");
    if (sandbox.pid == 0) run_sandbox_child(go, report);
    close_fd(&go[0]);
    close_fd(&report[1]);
    snprintf(path, sizeof path, "/proc/%d/ns/user", sandbox.pid);
    sandbox.user_namespace = open(path, O_RDONLY | O_CLOEXEC);
    if (sandbox.user_namespace < 0) return failed("opening the user namespace");
    if (!plan_run(OUTSIDE)) return false;
    slots_close_all_but("control");
    if (!write_all(go[1], "", 1)) return failed("releasing the sandbox");
    return await_start(report[0]);
}

/* Kills the sandbox, and returns the guest's wait status. The kernel lets process 1 be reaped only after every other
 * process of its namespace. With no PID namespace, those become the launcher's children. */
static int end_sandbox(void) {
    int status = 0;
    slots_close_all_but("");
    if (sandbox.pid > 0 && kill(sandbox.pid, SIGKILL) == 0)
        while (waitpid(sandbox.pid, &status, 0) < 0 && errno == EINTR) {}
    for (pid_t reaped; (reaped = waitpid(-1, NULL, WNOHANG)) >= 0;)
        if (reaped == 0 && (process_tree_kill((struct process_tree){.subreaper = getpid()}) == 0 || usleep(1000) < 0))
            break;
    return status;
}

int main(int argc, char **argv) {
    if (argc > 1 && !strcmp(argv[1], MULTIPLEXER_FLAG)) return run_multiplexer();
    bool multiplexed = argc > 1 && !strcmp(argv[1], MULTIPLEXED_FLAG);
    if (multiplexed && prctl(PR_SET_NAME, argv[0]) < 0) die("prctl");
    umask(0);
    int signals = catch_signals();
    if (signals < 0) die("catching signals");
    if (!plan_read(STDIN_FILENO)) die("reading the plan");
    if (!plan_run(FIRST)) return 1;

    bool ok = plan_run(BEFORE) && (!sandbox.startup_ms || start());
    if (!ok || sandbox.lifetime_ms == 0) {
        end_sandbox();
        if (!plan_run(AFTER) || !ok) return 1;
        if (multiplexed && dprintf(STDOUT_FILENO, "done\n") <= 0) return 1;
        return 0;
    }
    int64_t deadline = clock_ms(CLOCK_REALTIME) + sandbox.lifetime_ms;
    dprintf(STDOUT_FILENO, "ready %lld\n", (long long)deadline);
    const char *reason = supervise(slot_get("control"), signals, deadline);
    int64_t ended_at = clock_ms(CLOCK_REALTIME);
    if (strcmp(reason, "stopped") != 0) terminate_guest();
    int status = end_sandbox();
    /* A machine that shuts down signals both the launcher and the guest, in either order. */
    if (!strcmp(reason, "guest") && WIFEXITED(status) && WEXITSTATUS(status) == 128 + SIGTERM) reason = "signal";
    if (!strcmp(reason, "signal") && mknod("keep", S_IFREG | 0600, 0) < 0 && errno != EEXIST) return 1;
    ok = plan_run(AFTER); /* This comes first, since it frees the disk space that the note may need. */
    int note = open("ended", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (note >= 0) dprintf(note, "%s %lld %d\n", reason, (long long)ended_at, status);
    return !ok || (sandbox.kept && fsync(note) < 0);
}
