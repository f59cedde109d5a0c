/* Defines the numbers of the guest protocol, which docs/protocol.md describes. sandyard/guest/protocol.py must
 * agree. */
#ifndef SANDYARD_PROTOCOL_H
#define SANDYARD_PROTOCOL_H

enum {
    PROTOCOL_VERSION = 1,     /* This stays 1, since the servers of 0.1.0 and 0.2.0 accept no other. */
    FRAME_HEADER = 9,         /* It holds a u32 payload size, a u32 channel and a u8 type. */
    MAX_PAYLOAD = 128 * 1024, /* This limits every frame but OPEN. */
    MAX_OPEN_PAYLOAD = 4 * 1024 * 1024,
    WINDOW = 1024 * 1024, /* Each side of a channel starts with this much credit. */
    FRAME_COST = 256,     /* A DATA frame from the guest uses this much extra credit. */
    MAX_CHANNELS = 2048,
};

/* HELLO names what this guest can do beyond the first release's. Add a name for each addition, and never remove one. */
#define PROTOCOL_FEATURES "give", "set-times", "set-access", "saved-attributes", "paced-output", "signal-leader", "link"

enum frame_type {
    FRAME_HELLO = 1,
    FRAME_OPEN,
    FRAME_DATA,
    FRAME_CREDIT,
    FRAME_CANCEL,
    FRAME_DONE,
    FRAME_FAIL,
    FRAME_END,
};

enum operation {
    OP_START = 1,
    OP_WAIT,
    OP_OUTPUT,
    OP_STDIN,
    OP_SIGNAL,
    OP_SHUTDOWN,
    OP_LIFETIME,
    OP_PAUSE,
    OP_RESIZE,
    OP_RELAY,
    OP_TAKE,
    OP_DIAL,
    OP_PREPARE,
    OP_PING,
    OP_LINK,
    OP_PUT = 32,
    OP_GET,
    OP_STAT,
    OP_LIST,
    OP_FIND,
    OP_MKDIR,
    OP_MOVE,
    OP_REMOVE,
    OP_WATCH,
    OP_SPACE,
    OP_XATTRS,
    OP_SET_XATTR,
    OP_LOAD,
    OP_GIVE,
    OP_SET_TIMES,
    OP_SET_ACCESS,
};

/* This says how far an OUTPUT channel follows a process. */
enum follow { FOLLOW_NOT, FOLLOW_TO_END, FOLLOW_UNTIL_CLOSED };

/* These are the kinds of message on a RELAY channel. */
enum relay_message { RELAY_LOOKUP = 'q', RELAY_CONNECTION = 'c', RELAY_LISTEN = 'l' };

enum { RELAY_PORT = 2 };

/* The interfaces whose frames a LINK channel carries have numbers from here on. */
enum { FIRST_RELAYED_LINK = 2000000000 };

enum { EXIT_BAD_IMAGE = 65, EXIT_DEADLINE = 124 };

/* This says what a FAIL frame's errno is about. */
enum subject {
    SUBJECT_REQUEST = 1,
    SUBJECT_PROCESS,
    SUBJECT_PATH,
    SUBJECT_CWD,
    SUBJECT_USER,
    SUBJECT_RESOURCES,
    SUBJECT_STDIN,
    SUBJECT_SOCKET,
};

enum status {
    STATUS_RUNNING = 0,
    STATUS_EXITED,
    STATUS_SIGNALLED,
    STATUS_TIMED_OUT,
    STATUS_OUT_OF_MEMORY,
    STATUS_CANCELLED,
    STATUS_OUT_OF_DISK,
};

#endif
