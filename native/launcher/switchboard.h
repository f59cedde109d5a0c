/* For a server on another machine: carries any number of streams over standard input and output.
 *
 * It first prints "sandyard-switchboard PID". From then on, a frame is a u32 size, a u32 stream, a u32 kind and
 * that many bytes. sandyard/backends/ssh/link.py is the other end.
 *
 *   RUN      a new stream, to the standard output of a launcher that gets the bytes as its plan
 *   CONNECT  a new stream, to the Unix socket whose folder and name are the bytes, each ended by a NUL
 *   DATA     both ways; the server may have 1 MiB on a stream that has not been taken yet
 *   TAKEN    to the server: a u32, how much more it may send
 *   CLOSE    both ways; to the server with a u32 errno
 *   PING     is sent back
 *
 * It exits when its input ends, or after a minute without a frame, so that no order is carried out much later than
 * it was given. What it has started lives on. */
#ifndef SANDYARD_SWITCHBOARD_H
#define SANDYARD_SWITCHBOARD_H

#define SWITCHBOARD_FLAG "--switchboard"

/* The argument of a launcher that it starts, which prints "done" after a plan that went well and started nothing. */
#define SWITCHED_FLAG "--switched"

int switchboard(void);

/* Returns a connection that does not block, or -1. */
int connect_to(const char *name);

#endif
