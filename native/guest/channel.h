/* Serves the connections to the server. Each request on one has its own flow-controlled channel. */
#ifndef SANDYARD_CHANNEL_H
#define SANDYARD_CHANNEL_H

#include "log.h"
#include "protocol.h"
#include "wire.h"

struct connection;
struct process;

struct channel {
    struct channel *next;
    struct connection *connection;
    uint32_t id;
    bool closed;
    bool persistent;       /* The channel stays open even while the sandbox is idle. */
    int64_t credit;        /* The guest may send this many more bytes. */
    struct buffer inbound; /* The operation has yet to use these bytes, at most WINDOW. */
    bool inbound_ends;     /* The server has sent END. */

    /* Does a bounded piece of the operation, on every turn of the loop, and returns whether more
     * could be done at once. It calls loop_watch for whatever it waits on. */
    bool (*advance)(struct channel *);
    void (*release)(struct channel *);

    /* Each operation uses these fields in its own way. */
    struct process *process;
    uint64_t position, remaining;
    bool flag;
    int fd;
    struct log_reader reader;
    struct buffer answer;
};

/* Reads an OPEN frame and sets `advance`, or closes the channel. */
typedef void channel_opener(struct channel *, struct reader *);

void connections_setup(const char *boot_id, channel_opener *opener);
/* Adds a connection and greets the server. Unless `helper_pipe` is -1, it is closed with the connection. */
void connection_add(int input, int output, int helper_pipe);
size_t connections_count(void);
void connections_turn(void);

bool channel_can_send(const struct channel *channel);

/* Sends DATA, or DONE or FAIL, which close the channel. */
void channel_send(struct channel *channel, enum frame_type type, const void *payload, size_t size);
void channel_fail(struct channel *channel, enum subject subject, int error);

/* Sends DONE, and passes `fd` with it. The connection must be a Unix socket that serves nothing else. */
void channel_pass_fd(struct channel *channel, int fd);

/* Drops bytes from `inbound`, and lets the server send as many more. */
void channel_consume(struct channel *channel, size_t size);

void put_failure(struct buffer *payload, enum subject subject, int error, const char *detail);

#endif
