/* Connections to the server, and the flow-controlled channels on them: one for each request. */
#ifndef SANDYARD_CHANNEL_H
#define SANDYARD_CHANNEL_H

#include "protocol.h"
#include "wire.h"

struct connection;
struct process;

struct channel {
    struct channel *next;
    struct connection *connection;
    uint32_t id;
    bool closed;
    bool standing;         /* it is open even while the sandbox is idle */
    int64_t credit;        /* how much more we may send */
    struct buffer inbound; /* at most WINDOW bytes that the operation has not used yet */
    bool inbound_ends;     /* no more will follow them */

    /* Does a bounded piece of the operation, on every turn of the loop, and returns whether more
     * could be done at once. It calls loop_watch for whatever it waits on. */
    bool (*advance)(struct channel *);
    void (*release)(struct channel *);

    /* The operation's own state. */
    struct process *process;
    uint64_t position, remaining;
    bool flag;
    int fd;
};

/* Reads an OPEN frame and sets `advance`, or closes the channel. */
typedef void channel_opener(struct channel *, struct reader *);

void connections_setup(const char *boot_id, channel_opener *opener);
/* `tether`, if not -1, is closed with the connection. */
void connection_add(int input, int output, int tether);
size_t connections_count(void);
void connections_turn(void);

bool channel_can_send(const struct channel *channel);

/* Sends DATA, or DONE or FAIL, which close the channel. */
void channel_send(struct channel *channel, enum frame_type type, const void *payload, size_t size);
void channel_fail(struct channel *channel, enum subject subject, int error);

/* Sends DONE, and gives `fd` away with it. For a connection that is a Unix socket, and serves nothing else. */
void channel_hand_over(struct channel *channel, int fd);

/* Drops bytes from `inbound`, and lets the server send as many more. */
void channel_consume(struct channel *channel, size_t size);

void put_failure(struct buffer *payload, enum subject subject, int error, const char *detail);

#endif
