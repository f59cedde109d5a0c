#include "supervise.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/system.h"
#include "plan.h"

/* Runs the REDIRECT phase in a child, and reports a step that fails to the client. */
static bool redirect(int client) {
    int status;
    pid_t helper = fork();
    if (helper == 0) {
        sandbox.report = client;
        _exit(!plan_run(REDIRECT));
    }
    return helper > 0 && waitpid(helper, &status, 0) == helper && status == 0;
}

static void send_hub(int client) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &(int){HUB_FD}, sizeof(int));
    struct iovec byte = {"", 1};
    struct msghdr answer = {.msg_iov = &byte, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    sendmsg(client, &answer, MSG_NOSIGNAL); /* It fails only if the client has left. */
}

/* Serves one request on the control socket, and returns whether it asked to stop the sandbox. */
static bool serve(int control, int64_t *deadline) {
    char line[64] = "";
    int client = accept4(control, NULL, NULL, SOCK_CLOEXEC);
    struct pollfd request = {.fd = client, .events = POLLIN};
    if (client >= 0 && poll(&request, 1, 1000) > 0 && read(client, line, sizeof line - 1) > 0) {
        if (!strcmp(line, "stop\n")) return true;
        if (!strcmp(line, "hub\n") && sandbox.has_hub) send_hub(client);
        if (!strcmp(line, "divert\n") && redirect(client)) dprintf(client, "alive %lld\n", (long long)*deadline);
        /* A deadline that has passed stands, however closely an extension follows it. */
        int64_t now = clock_ms(CLOCK_REALTIME);
        bool relative = !strncmp(line, "last ", 5);
        if ((relative || !strncmp(line, "extend ", 7)) && now < *deadline) {
            *deadline = MAX(*deadline, relative ? now + MIN(atoll(line + 5), 1LL << 48) : atoll(line + 7));
            dprintf(client, "alive %lld\n", (long long)*deadline);
        }
    }
    close_fd(&client);
    return false;
}

static bool guest_has_exited(void) {
    siginfo_t ended = {0};
    return waitid(P_PID, (id_t)sandbox.pid, &ended, WEXITED | WNOHANG | WNOWAIT) < 0 || ended.si_pid != 0;
}

void terminate_guest(void) {
    enum { TIMEOUT_MS = 2000 };
    int64_t deadline = clock_ms(CLOCK_MONOTONIC) + TIMEOUT_MS;
    if (kill(sandbox.pid, SIGTERM) < 0 || kill(sandbox.pid, SIGCONT) < 0) return;
    while (!guest_has_exited() && clock_ms(CLOCK_MONOTONIC) < deadline) usleep(1000);
}

const char *supervise(int control, int signals, int64_t deadline) {
    /* The timer uses wall-clock time, so that the deadline is the promised one even across a suspend. */
    int timer = timerfd_create(CLOCK_REALTIME, TFD_CLOEXEC);
    while (clock_ms(CLOCK_REALTIME) < deadline) {
        struct itimerspec when = {.it_value = {deadline / 1000, deadline % 1000 * 1000000}};
        struct pollfd events[] = {{signals, POLLIN, 0}, {control, POLLIN, 0}, {timer, POLLIN, 0}};
        if (timerfd_settime(timer, TFD_TIMER_ABSTIME, &when, NULL) < 0) return "error";
        if (poll(events, COUNT(events), -1) < 0 && errno != EINTR) return "error";
        struct signalfd_siginfo received;
        if (events[0].revents && read(signals, &received, sizeof received) > 0) {
            if (received.ssi_signo != SIGCHLD) return "signal";
            if (guest_has_exited()) return "guest";
        }
        if (events[1].revents && serve(control, &deadline)) return "stopped";
    }
    return "deadline";
}
