#include "spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../common/system.h"
#include "protocol.h"
#include "user.h"

enum { START_FD = 3, EXITS_FD = 4, EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

/* The OOM killer takes commands first, then subreapers, and the guest last. It can strike again while its victim's
 * memory is still being freed, if the guest needs a page just then. The victim's subreaper takes that second kill, which
 * frees enough for the guest, and the guest inherits the command's status. */
#define COMMAND_OOM_SCORE "1000"
#define SUBREAPER_OOM_SCORE "500"

/* Not every runtime has this file. */
static void set_oom_score(const char *score) {
    int file = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
    if (file >= 0) write_all(file, score, strlen(score));
    close_fd(&file);
}

static char **inherited;

/* Copies the list, since setenv reuses one that the C library has allocated. */
void spawn_inherit_environment(void) {
    size_t count = 0;
    while (environ[count]) count++;
    inherited = memcpy(allocate((count + 1) * sizeof *inherited), environ, count * sizeof *inherited);
}

static _Noreturn void refuse(int fd, enum subject subject) {
    struct start_report report = {0, (int32_t)subject, errno};
    _exit(write_all(fd, &report, sizeof report) ? 1 : 2);
}

/* As with a shell, this is the command's own result, with the reason on its stderr. */
static _Noreturn void cannot_run(const char *name, const char *reason, int code) {
    dprintf(STDERR_FILENO, "sandyard: %s: %s\n", name, reason);
    _exit(write_all(START_FD, &(struct start_report){0}, sizeof(struct start_report)) ? code : 1);
}

static bool add_inherited(bool is_own_user) {
    for (char **entry = inherited; entry && *entry; entry++) {
        char *value = duplicate(*entry);
        const char *name = strsep(&value, "=");
        bool names_user = !strcmp(name, "HOME") || !strcmp(name, "USER") || !strcmp(name, "LOGNAME");
        if (value && *name && (is_own_user || !names_user) && setenv(name, value, 0) < 0) return false;
    }
    return true;
}

static void set_environment(const struct command *command, const struct user *user, bool is_own_user) {
    environ = (char **)command->env;
    if (!add_inherited(is_own_user) || setenv("HOME", user->home, 0) < 0 ||
        setenv("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", 0) < 0 ||
        (*user->name && (setenv("USER", user->name, 0) < 0 || setenv("LOGNAME", user->name, 0) < 0)))
        refuse(START_FD, SUBJECT_RESOURCES);
}

/* Like a shell, runs a file with no #! line as a script. */
static void execute_file(const char *path, const char **argv) {
    execv(path, (char **)argv);
    if (errno != ENOEXEC) return;
    char start[128] = "";
    if (!read_text(AT_FDCWD, path, start, sizeof start) || !strncmp(start, "\177ELF", 4)) {
        errno = ENOEXEC;
        return;
    }
    size_t count = 0;
    while (argv[count]) count++;
    const char **longer = allocate((count + 2) * sizeof *longer);
    memcpy(longer + 1, argv, count * sizeof *longer);
    longer[0] = "sh";
    longer[1] = path;
    execv("/bin/sh", (char **)longer);
    errno = ENOEXEC;
}

/* Returns the errno that explains best why nothing ran, and whether such a file exists at all. */
static int execute(const char **argv, bool *exists) {
    bool search = !strchr(argv[0], '/');
    char *folders = duplicate(search ? getenv("PATH") : "");
    int cause = ENOENT;
    while (folders && *argv[0]) {
        const char *folder = strsep(&folders, ":");
        char path[PATH_MAX];
        struct stat status;
        if (snprintf(path, sizeof path, "%s%s%s", folder, *folder ? "/" : "", argv[0]) >= (int)sizeof path) continue;
        if (stat(path, &status) < 0) {
            if (!search && errno != ENOTDIR) cause = errno;
            continue;
        }
        if (search && S_ISDIR(status.st_mode)) continue;
        *exists = true;
        execute_file(path, argv);
        cause = S_ISDIR(status.st_mode) ? EISDIR : errno;
        if (cause != EACCES) break;
    }
    return cause;
}

static _Noreturn void execute_shell(const char *script) {
    static const char *const shells[] = {"/bin/bash", "bash", "/bin/sh", "sh"};
    for (size_t i = 0; i < COUNT(shells); i++) {
        bool exists = false;
        const char *argv[] = {shells[i], "-c", "--", script, NULL};
        if (execute(argv, &exists) == E2BIG)
            cannot_run(shells[i], "the script is too long; put it in a file", EXIT_CANNOT_RUN);
    }
    cannot_run("sh", "this sandbox has no shell; give the command as a list of arguments", EXIT_NOT_FOUND);
}

static _Noreturn void execute_program(const char **argv) {
    bool exists = false;
    int cause = execute(argv, &exists);
    const char *reason = strerror(cause);
    if (cause == ENOENT && exists)
        reason = "its interpreter was not found; check its #! line, and for Windows line endings";
    else if (cause == ENOENT && strchr(argv[0], ' '))
        reason = "no such program; give each argument on its own, or use a shell script";
    else if (cause == ENOENT)
        reason = strchr(argv[0], '/') ? "no such program" : "no such program in the sandbox's PATH";
    else if (cause == EACCES && exists) reason = "permission denied; make it executable with chmod +x";
    cannot_run(argv[0], reason, cause == ENOENT && !exists ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

static uint64_t kept_capabilities = UINT64_MAX;

void spawn_keep_capabilities(uint64_t mask) { kept_capabilities = mask; }

/* A program gets no capability that is outside the bounding set, even if root runs it. In a sandbox that has no root,
 * the guest cannot change that set, and no program can get any. */
bool spawn_withhold_capabilities(void) {
    if (geteuid() != 0 && prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1) return true;
    for (unsigned long number = 0; kept_capabilities != UINT64_MAX && number < 64; number++) {
        bool is_unwanted = !(kept_capabilities >> number & 1) && prctl(PR_CAPBSET_READ, number, 0, 0, 0) == 1;
        if (is_unwanted && prctl(PR_CAPBSET_DROP, number, 0, 0, 0) < 0) return false;
    }
    return true;
}

static struct {
    int resource;
    struct rlimit values;
} limits[16];
static size_t limit_count;

bool spawn_set_limit(const char *text) {
    int resource;
    long long soft, hard;
    struct rlimit own;
    if (limit_count == COUNT(limits) || sscanf(text, "%d %lld %lld", &resource, &soft, &hard) != 3)
        return fail_with(EINVAL);
    if (syscall(SYS_prlimit64, 0, resource, NULL, &own) < 0) return false;
    own.rlim_max = MIN(own.rlim_max, (rlim_t)hard);
    limits[limit_count].resource = resource;
    limits[limit_count++].values = (struct rlimit){MIN(own.rlim_max, (rlim_t)soft), own.rlim_max};
    return true;
}

static bool apply_limits(void) {
    for (size_t i = 0; i < limit_count; i++)
        if (syscall(SYS_prlimit64, 0, limits[i].resource, &limits[i].values, NULL) < 0) return false;
    return true;
}

static _Noreturn void run_command(const struct command *command) {
    struct start_report report = {getpid(), 0, 0};
    if (close(EXITS_FD) < 0 || fcntl(START_FD, F_SETFD, FD_CLOEXEC) < 0 || setsid() < 0 ||
        !write_all(START_FD, &report, sizeof report))
        refuse(START_FD, SUBJECT_RESOURCES);

    if (command->terminal && ioctl(STDIN_FILENO, TIOCSCTTY, 0) < 0) refuse(START_FD, SUBJECT_RESOURCES);

    set_oom_score(COMMAND_OOM_SCORE);
    if (!spawn_withhold_capabilities()) refuse(START_FD, SUBJECT_RESOURCES);

    struct user user;
    if (!user_find(command->user, &user)) refuse(START_FD, SUBJECT_USER);
    /* Opening /dev/stdout opens the pipe or terminal anew, which only its owner may do. */
    for (int fd = 0; fd < 3 && user.uid != geteuid(); fd++) {
        struct stat status;
        bool its_own = command->terminal || (fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode));
        if (its_own && fchown(fd, user.uid, (gid_t)-1) < 0) break;
    }
    bool is_own_user = user.uid == geteuid();
    if (!user_become(&user)) refuse(START_FD, SUBJECT_USER);
    if (chdir(command->cwd) < 0) refuse(START_FD, SUBJECT_CWD);
    set_environment(command, &user, is_own_user);
    if (!apply_limits()) refuse(START_FD, SUBJECT_RESOURCES);

    sigset_t none;
    if (signal(SIGPIPE, SIG_DFL) == SIG_ERR || signal(SIGXFSZ, SIG_DFL) == SIG_ERR) refuse(START_FD, SUBJECT_RESOURCES);
    if (sigemptyset(&none) < 0 || sigprocmask(SIG_SETMASK, &none, NULL) < 0) refuse(START_FD, SUBJECT_RESOURCES);
    if (command->shell) execute_shell(command->argv[0]);
    execute_program(command->argv);
}

static _Noreturn void run_subreaper(const struct command *command, const struct spawn_fds *fds) {
    sigset_t all;
    const int kept[] = {fds->stdio[0], fds->stdio[1], fds->stdio[2], fds->start, fds->exits};
    if (!keep_only_fds(kept, (int)COUNT(kept))) refuse(fds->start, SUBJECT_RESOURCES);
    if (sigfillset(&all) < 0 || sigprocmask(SIG_SETMASK, &all, NULL) < 0 ||
        (prctl(PR_SET_CHILD_SUBREAPER, 1) < 0 && errno != EINVAL))
        refuse(START_FD, SUBJECT_RESOURCES);
    set_oom_score(SUBREAPER_OOM_SCORE);
    /* The command may overwrite the memory that it shares through vfork, since the subreaper uses none of it again. The
     * command's change of user also resets whether that memory can be dumped. */
    pid_t child = vfork();
    if (child == 0) run_command(command);
    if (child < 0 || prctl(PR_SET_DUMPABLE, 0) < 0) refuse(START_FD, SUBJECT_RESOURCES);
    for (int fd = 0; fd < EXITS_FD; fd++) close(fd);

    for (;;) {
        /* Report before reaping: if the subreaper is killed in between, the guest inherits the status. */
        siginfo_t ended = {0};
        struct rusage usage;
        if (syscall(SYS_waitid, P_ALL, 0, &ended, WEXITED | WNOWAIT, &usage) < 0) {
            if (errno == EINTR) continue;
            _exit(errno == ECHILD ? 0 : 1);
        }
        if (ended.si_pid == child) {
            struct exit_report report = {getpid(), ended.si_code == CLD_EXITED ? ended.si_status << 8 : ended.si_status,
                                         usage.ru_maxrss};
            if (!write_all(EXITS_FD, &report, sizeof report)) _exit(1);
            child = 0;
        }
        if (waitpid(ended.si_pid, NULL, 0) < 0 && errno != EINTR) _exit(1);
    }
}

pid_t spawn(const struct command *command, const struct spawn_fds *fds) {
    pid_t subreaper = fork();
    if (subreaper == 0) run_subreaper(command, fds);
    return subreaper;
}
