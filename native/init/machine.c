#include "machine.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/random.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/folders.h"
#include "../common/system.h"

#define DISK_DRIVER "/sys/bus/virtio/drivers/virtio_blk/"

enum { SEED_SIZE = 32, NOTE_SIZE = 4096, MAX_DISKS = 8 };

static char disks[MAX_DISKS][32], note[NOTE_SIZE];
static size_t disk_count;
static pid_t launcher;

static _Noreturn void power_off(void) {
    sync();
    int fd = open("/dev/note", O_WRONLY | O_SYNC);
    if (fd >= 0) write_all(fd, note, sizeof note);
    reboot(RB_AUTOBOOT); /* QEMU exits instead of rebooting. */
    _exit(1);
}

void die(const char *what) {
    snprintf(note, sizeof note, "init 0 0\n%s: %s\n", what, strerror(errno));
    fprintf(stderr, "sandyard-init: %s", strchr(note, '\n') + 1);
    power_off();
}

/* Copies the guest's results to the disk `note`, after the exit note. */
static void copy_results(void) {
    static char piece[1 << 16];
    int from = open("results", O_RDONLY);
    int to = open("/dev/note", O_WRONLY);
    bool ok = from >= 0 && to >= 0 && lseek(to, NOTE_SIZE, SEEK_SET) >= 0;
    for (ssize_t size; ok && (size = read(from, piece, sizeof piece)) > 0;) ok = write_all(to, piece, (size_t)size);
    close_fd(&from);
    close_fd(&to);
}

void machine_end(void) {
    copy_results();
    if (read_text(AT_FDCWD, "ended", note, 100)) read_text(AT_FDCWD, "guest.log", note + strlen(note), 1000);
    power_off();
}

static void write_setting(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0 || !write_all(fd, text, strlen(text))) die(path);
    close_fd(&fd);
}

static void attach(const char *source, const char *path, const char *type, unsigned long flags, const char *options) {
    if (!make_folders(path, 0755) || mount(source, path, type, flags, options) < 0) die(path);
}

/* Loads the kernel modules, which are numbered in the order of loading. */
static void load_modules(void) {
    for (int number = 0;; number++) {
        char path[32];
        snprintf(path, sizeof path, "/modules/%d", number);
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        if (fd < 0) return;
        if (syscall(SYS_finit_module, fd, "", 0) < 0 && errno != EEXIST) die("loading a module");
        close_fd(&fd);
        unlink(path);
    }
}

/* Unbinds the disks. Those of a saved state are placeholders, so the kernel must forget all about them. */
static void unbind_disks(void) {
    DIR *bound = opendir(DISK_DRIVER);
    if (!bound) die("the kernel's driver virtio_blk");
    for (struct dirent *entry; disk_count < MAX_DISKS && (entry = readdir(bound));)
        if (!strncmp(entry->d_name, "virtio", 6)) snprintf(disks[disk_count++], sizeof *disks, "%.31s", entry->d_name);
    closedir(bound);
    for (size_t i = 0; i < disk_count; i++) write_setting(DISK_DRIVER "unbind", disks[i]);
}

/* Binds the real disks, and links each in /dev under its serial number. */
static void bind_disks(void) {
    for (size_t i = 0; i < disk_count; i++) {
        char device[] = {'v', 'd', (char)('a' + i), '\0'}, path[64], name[32] = "/dev/";
        write_setting(DISK_DRIVER "bind", disks[i]);
        snprintf(path, sizeof path, "/sys/block/%s/serial", device);
        if (!read_text(AT_FDCWD, path, name + 5, sizeof name - 5) || symlink(device, name) < 0) die(path);
    }
}

/* The kernel sizes these for a small machine, and they would bind before the sandbox's own limits do. */
static void lift_limits(void) {
    write_setting("/proc/sys/kernel/pid_max", "4194304");
    write_setting("/proc/sys/kernel/threads-max", "4194304");
    write_setting("/proc/sys/vm/overcommit_memory", "1");
    if (setrlimit(RLIMIT_NPROC, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}) < 0 ||
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1 << 20}) < 0)
        die("setrlimit");
}

void machine_prepare(void) {
    /* The launcher pivots, which cannot be done from the kernel's first file system itself. */
    attach("/", "/root", NULL, MS_BIND, NULL);
    if (chdir("/root") < 0 || mount(".", "/", NULL, MS_MOVE, NULL) < 0 || chroot(".") < 0) die("moving the root");
    attach("dev", "/dev", "devtmpfs", 0, NULL);
    attach("proc", "/proc", "proc", 0, NULL);
    attach("sys", "/sys", "sysfs", 0, NULL);
    attach("cgroup", "/sys/fs/cgroup", "cgroup2", 0, NULL);
    write_setting("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids");
    write_setting("/proc/sys/vm/dirty_bytes", "134217728"); /* This keeps a stop quick, however large the memory is. */
    lift_limits();
    load_modules();
    unbind_disks();
    if (mkdir("/sandbox", 0700) < 0 || chdir("/sandbox") < 0 || mknod("keep", S_IFREG, 0) < 0) die("/sandbox");
}

/* Every machine that starts from one saved state has that state's clock and random numbers. */
static void set_clock_and_seed(const uint8_t *request) {
    int64_t now;
    struct {
        int bits, size;
        uint8_t bytes[SEED_SIZE];
    } seed = {8 * SEED_SIZE, SEED_SIZE, {0}};
    memcpy(&now, request, sizeof now);
    memcpy(seed.bytes, request + sizeof now, SEED_SIZE);
    if (clock_settime(CLOCK_REALTIME, &(struct timespec){now / 1000000000, now % 1000000000}) < 0) die("the clock");
    int pool = open("/dev/urandom", O_WRONLY | O_CLOEXEC);
    if (pool < 0 || ioctl(pool, RNDADDENTROPY, &seed) < 0 || ioctl(pool, RNDRESEEDCRNG) < 0) die("seeding");
    close_fd(&pool);
}

int start_sandbox(const uint8_t *request, size_t size) {
    if (launcher || size != sizeof(int64_t) + SEED_SIZE) return -1;
    set_clock_and_seed(request);
    bind_disks();
    attach("/dev/image", "/image", "ext4", MS_RDONLY, NULL);
    attach("/dev/logs", "/sandbox/fs", "ext4", 0, "discard,noinit_itable");
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0 || (launcher = fork()) < 0) die("fork");
    if (launcher == 0) {
        if (dup2(ends[1], STDIN_FILENO) >= 0 && dup2(ends[1], STDOUT_FILENO) >= 0)
            execl("/launcher", "sandyard-launcher", (char *)NULL);
        _exit(1);
    }
    close_fd(&ends[1]);
    if (!set_nonblocking(ends[0])) die("fcntl");
    return ends[0];
}

bool sandbox_has_ended(void) { return launcher && waitpid(launcher, NULL, WNOHANG) == launcher; }
