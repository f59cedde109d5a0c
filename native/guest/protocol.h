/* The guest protocol, as docs/protocol.md describes it. sandyard/guest/protocol.py is its twin. */
#ifndef SANDYARD_PROTOCOL_H
#define SANDYARD_PROTOCOL_H

enum {
    PROTOCOL_VERSION = 1,
    FRAME_HEADER = 9,         /* u32 payload size, u32 channel, u8 type */
    MAX_PAYLOAD = 128 * 1024, /* of every frame but OPEN */
    MAX_OPEN_PAYLOAD = 4 * 1024 * 1024,
    WINDOW = 1024 * 1024, /* credit that each side of a channel starts with */
    FRAME_COST = 256,     /* extra credit that a DATA frame from the guest uses */
    MAX_CHANNELS = 2048,
};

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
    OP_FURNISH,
    OP_PING,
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
};

/* The kinds of note on a RELAY channel. */
enum note { NOTE_LOOKUP = 'q', NOTE_CONNECTION = 'c', NOTE_LISTEN = 'l' };

enum { RELAY_PORT = 2 };

enum { EXIT_BAD_IMAGE = 65, EXIT_DEADLINE = 124 };

/* What a FAIL frame's errno is about. */
enum subject {
    ABOUT_REQUEST = 1,
    ABOUT_PROCESS,
    ABOUT_PATH,
    ABOUT_CWD,
    ABOUT_USER,
    ABOUT_RESOURCES,
    ABOUT_STDIN,
    ABOUT_SOCKET,
};

enum status {
    STATUS_RUNNING = 0,
    STATUS_EXITED,
    STATUS_SIGNALLED,
    STATUS_TIMED_OUT,
    STATUS_OUT_OF_MEMORY,
    STATUS_CANCELLED,
};

#endif
