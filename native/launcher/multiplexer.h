/* The multiplexer carries any number of streams over standard input and output, for a server on another machine.
 *
 * It first prints "sandyard-switchboard PID". From then on, a frame is a u32 size, a u32 stream, a u32 kind and
 * that many bytes. The ssh driver is the other end.
 *
 *   RUN      a new stream, to the standard output of a launcher that gets the bytes as its plan
 *   CONNECT  a new stream, to the Unix socket whose folder and name are the bytes, each ended by a NUL
 *   DATA     both ways; the server may have 1 MiB on a stream that has not been taken yet
 *   CREDIT   to the server: a u32, how much more it may send
 *   CLOSE    both ways; to the server with a u32 errno
 *   PING     is sent back
 *
 * It exits when its input ends, or after a minute without a frame, so that no request is carried out much later than
 * it was sent. What it has started lives on. */
#ifndef SANDYARD_MULTIPLEXER_H
#define SANDYARD_MULTIPLEXER_H

#define MULTIPLEXER_FLAG "--switchboard"

/* The multiplexer passes this to each launcher that it starts. Such a launcher prints "done" after a plan that
 * succeeded and started nothing. */
#define MULTIPLEXED_FLAG "--switched"

int run_multiplexer(void);

/* Returns a connection that does not block, or -1. */
int connect_to(const char *name);

#endif
