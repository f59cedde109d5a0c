#include "preallocation.h"

#include <errno.h>
#include <linux/audit.h>
#include <linux/falloc.h>
#include <linux/filter.h>
#include <linux/magic.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../common/system.h"
#include "disk_usage.h"
#include "disk_watch.h"
#include "loop.h"
#include "workload.h"

#ifdef __aarch64__
#define OWN_ARCH AUDIT_ARCH_AARCH64
#else
#define OWN_ARCH AUDIT_ARCH_X86_64
#endif

/* The ioctls FS_IOC_RESVSP, FS_IOC_RESVSP64 and FS_IOC_ZERO_RANGE allocate as `fallocate` does. Their size lies in the
 * caller's memory, where it could change after the guest has read it, so they are refused. */
enum { RESERVE = 0x40305828, RESERVE_64 = 0x4030582a, ZERO_RANGE = 0x40305839 };

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define IF_EQUAL(value, then, otherwise) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, then, otherwise)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)

static int listener = -1;

void preallocation_setup(void) {
    struct sock_filter filter[] = {
        LOAD(arch),
        IF_EQUAL(OWN_ARCH, 0, 11),
        LOAD(nr),
        IF_EQUAL(SYS_fallocate, 0, 3),
        LOAD(args[1]),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_COLLAPSE_RANGE, 7, 0),
        RETURN(SECCOMP_RET_USER_NOTIF),
        IF_EQUAL(SYS_ioctl, 0, 5),
        LOAD(args[1]),
        IF_EQUAL(RESERVE, 2, 0),
        IF_EQUAL(RESERVE_64, 1, 0),
        IF_EQUAL(ZERO_RANGE, 0, 1),
        RETURN(SECCOMP_RET_ERRNO | EOPNOTSUPP),
        RETURN(SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT(filter), filter};
    unsigned flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    listener = (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
}

static bool is_in_memory(pid_t pid, int fd) {
    struct statfs system;
    return workload_statfs(pid, fd, &system) && system.f_type == TMPFS_MAGIC && !disk_holds(&system);
}

static void answer(void *unused) {
    (void)unused;
    struct seccomp_notif call = {0};
    if (syscall(SYS_ioctl, listener, SECCOMP_IOCTL_NOTIF_RECV, &call) < 0) return;
    struct seccomp_notif_resp reply = {.id = call.id};
    if (disk_admits_bytes(call.data.args[3]) || is_in_memory((pid_t)call.pid, (int)call.data.args[0]))
        reply.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    else reply.error = -ENOSPC;
    /* ENOENT means that the caller has died. Linux before 5.5 cannot let a call go on, and has to refuse it. */
    if (syscall(SYS_ioctl, listener, SECCOMP_IOCTL_NOTIF_SEND, &reply) < 0 && errno == EINVAL) {
        reply = (struct seccomp_notif_resp){.id = call.id, .error = -EOPNOTSUPP};
        syscall(SYS_ioctl, listener, SECCOMP_IOCTL_NOTIF_SEND, &reply);
    }
}

void preallocation_turn(void) { loop_watch(listener, POLLIN, answer, NULL); }
