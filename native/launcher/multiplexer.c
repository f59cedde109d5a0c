#include "multiplexer.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "../common/system.h"
#include "plan.h"

enum { RUN, CONNECT, DATA, CREDIT, CLOSE, PING };
enum { WINDOW = 1 << 20, PIECE = 1 << 16, MAX_STREAMS = 16384, MAX_SILENT_SECONDS = 60 };

struct header {
    uint32_t size, stream, kind;
};

static struct stream {
    uint32_t number;
    int fd;
    char *waiting;
    size_t size;
} streams[MAX_STREAMS];
static size_t stream_count;

static struct {
    struct header header;
    char bytes[PIECE];
} outgoing;

static void send_frame(uint32_t stream, uint32_t kind, size_t size) {
    outgoing.header = (struct header){(uint32_t)size, stream, kind};
    if (!write_all(STDOUT_FILENO, &outgoing, sizeof outgoing.header + size)) exit(1);
}

static void send_number(uint32_t stream, uint32_t kind, uint32_t number) {
    memcpy(outgoing.bytes, &number, sizeof number);
    send_frame(stream, kind, sizeof number);
}

int connect_to(const char *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(name) >= sizeof address.sun_path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    strcpy(address.sun_path, name);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) < 0) close_fd(&fd);
    return fd;
}

/* Connects from within the socket's folder, whose path may be too long for an address. */
static int connect_in(const char *bytes, size_t size) {
    if (size == 0 || bytes[size - 1] || strlen(bytes) + 1 == size) {
        errno = EINVAL;
        return -1;
    }
    int fd = chdir(bytes) == 0 ? connect_to(bytes + strlen(bytes) + 1) : -1;
    int cause = errno;
    if (chdir("/") < 0) exit(1);
    errno = cause;
    return fd;
}

static int run_launcher(const char *plan, size_t size) {
    int ends[2] = {-1, -1};
    int source = memfd_create("plan", MFD_CLOEXEC);
    bool ok = source >= 0 && write_all(source, plan, size) && lseek(source, 0, SEEK_SET) == 0 &&
              socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0;
    pid_t child = ok ? fork() : -1;
    if (child == 0) {
        if (setsid() >= 0 && keep_only_fds((int[]){source, ends[1], open("/dev/null", O_WRONLY)}, 3))
            execve("/proc/self/exe", (char *[]){"sandyard-launcher", MULTIPLEXED_FLAG, NULL}, (char *[]){NULL});
        _exit(1);
    }
    close_fd(&source);
    close_fd(&ends[1]);
    if (child < 0) close_fd(&ends[0]);
    return ends[0];
}

static void close_stream(struct stream *stream) {
    close_fd(&stream->fd);
    free(stream->waiting);
    *stream = streams[--stream_count];
}

static void handle_frame(struct header header, const char *bytes) {
    struct stream *stream = NULL;
    for (size_t i = 0; i < stream_count && !stream; i++)
        if (streams[i].number == header.stream) stream = &streams[i];
    if (header.kind == RUN || header.kind == CONNECT) {
        int fd = -1;
        if (stream_count == MAX_STREAMS) errno = EMFILE;
        else if (header.kind == RUN) fd = run_launcher(bytes, header.size);
        else fd = connect_in(bytes, header.size);
        if (fd < 0) send_number(header.stream, CLOSE, (uint32_t)errno);
        else streams[stream_count++] = (struct stream){header.stream, fd, NULL, 0};
    } else if (header.kind == DATA && stream) {
        if (stream->size + header.size > WINDOW) exit(1);
        stream->waiting = reallocate(stream->waiting, stream->size + header.size);
        memcpy(stream->waiting + stream->size, bytes, header.size);
        stream->size += header.size;
    } else if (header.kind == CLOSE && stream) {
        close_stream(stream);
    } else if (header.kind == PING) {
        send_frame(0, PING, 0);
    }
}

static bool read_frames(void) {
    static char held[sizeof(struct header) + MAX_PLAN_BYTES];
    static size_t size;
    ssize_t got = read(STDIN_FILENO, held + size, sizeof held - size);
    if (got <= 0) return false;
    size += (size_t)got;
    size_t used = 0;
    for (struct header header; size - used >= sizeof header; used += sizeof header + header.size) {
        memcpy(&header, held + used, sizeof header);
        if (header.size > MAX_PLAN_BYTES) return false;
        if (size - used - sizeof header < header.size) break;
        alarm(MAX_SILENT_SECONDS);
        handle_frame(header, held + used + sizeof header);
    }
    size -= used;
    memmove(held, held + used, size);
    return true;
}

/* Moves a stream's bytes both ways. What a closed peer cannot take is dropped, and what it has sent is still
 * forwarded. */
static void forward(struct stream *stream, short events) {
    if (stream->size && events & POLLOUT) {
        ssize_t sent = send(stream->fd, stream->waiting, stream->size, MSG_DONTWAIT | MSG_NOSIGNAL);
        size_t taken = 0;
        if (sent >= 0) taken = (size_t)sent;
        else if (errno != EAGAIN) taken = stream->size;
        stream->size -= taken;
        memmove(stream->waiting, stream->waiting + taken, stream->size);
        send_number(stream->number, CREDIT, (uint32_t)taken);
    }
    if (!(events & ~POLLOUT)) return;
    ssize_t got = recv(stream->fd, outgoing.bytes, PIECE, MSG_DONTWAIT);
    if (got > 0) {
        send_frame(stream->number, DATA, (size_t)got);
    } else if (got == 0 || errno != EAGAIN) {
        send_number(stream->number, CLOSE, 0);
        close_stream(stream);
    }
}

int run_multiplexer(void) {
    static struct pollfd events[MAX_STREAMS + 1];
    struct rlimit files;
    sigset_t none;
    if (getrlimit(RLIMIT_NOFILE, &files) < 0 || sigemptyset(&none) < 0) return 1;
    files.rlim_cur = files.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &files) < 0 || chdir("/") < 0 || sigprocmask(SIG_SETMASK, &none, NULL) < 0 ||
        signal(SIGCHLD, SIG_IGN) == SIG_ERR || signal(SIGALRM, SIG_DFL) == SIG_ERR)
        return 1;
    alarm(MAX_SILENT_SECONDS);
    if (dprintf(STDOUT_FILENO, "\nsandyard-switchboard %d\n", getpid()) < 0) return 1;
    for (;;) {
        size_t count = stream_count;
        for (size_t i = 0; i < count; i++)
            events[i] = (struct pollfd){streams[i].fd, streams[i].size ? POLLIN | POLLOUT : POLLIN, 0};
        events[count] = (struct pollfd){STDIN_FILENO, POLLIN, 0};
        if (poll(events, count + 1, -1) < 0 && errno != EINTR) return 1;
        /* This goes backwards, since the last stream takes the place of one that ends. */
        for (size_t i = count; i-- > 0;) forward(&streams[i], events[i].revents);
        if (events[count].revents && !read_frames()) return 0;
    }
}
