/* Prints what the kernel lets this process do: each system call, with arguments that are no good, and each socket. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LAST_CALL = 470 };

static const char *try_call(long number) {
    pid_t child = fork();
    if (child == 0) {
        long result = syscall(number, -1L, -1L, -1L, -1L, -1L, -1L);
        _exit(result < 0 && (errno == EPERM || errno == ENOSYS));
    }
    int status = 0;
    waitpid(child, &status, 0);
    return WIFEXITED(status) && WEXITSTATUS(status) == 1 ? "refused" : "allowed";
}

int main(void) {
    for (long number = 0; number <= LAST_CALL; number++)
        if (number != SYS_pause && number != SYS_sync && number != SYS_vfork)
            printf("call.%ld\t%s\n", number, try_call(number));
    /* Only the families that need no module: asking for another would have the host load it. */
    static const struct {
        const char *name;
        int family, type, protocol;
    } sockets[] = {
        {"unix", AF_UNIX, SOCK_SEQPACKET, 0}, {"tcp", AF_INET, SOCK_STREAM, 0},    {"udp6", AF_INET6, SOCK_DGRAM, 0},
        {"icmp", AF_INET, SOCK_DGRAM, 1},     {"raw", AF_INET, SOCK_RAW, 1},       {"packet", AF_PACKET, SOCK_RAW, 0},
        {"route", AF_NETLINK, SOCK_RAW, 0},   {"audit", AF_NETLINK, SOCK_RAW, 9},  {"uevent", AF_NETLINK, SOCK_RAW, 15},
    };
    for (size_t i = 0; i < sizeof sockets / sizeof *sockets; i++) {
        int made = socket(sockets[i].family, sockets[i].type, sockets[i].protocol);
        printf("socket.%s\t%s\n", sockets[i].name, made < 0 ? "refused" : "allowed");
    }
}
