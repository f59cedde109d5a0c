#include "loop.h"

#include <limits.h>

#include "../common/system.h"

struct handler {
    loop_callback *callback;
    void *context;
};

static struct pollfd *watched;
static struct handler *handlers;
static size_t count, capacity;
static int timeout = -1;

void loop_watch(int fd, short events, loop_callback *callback, void *context) {
    if (fd < 0) return;
    if (count == capacity) {
        capacity = capacity * 2 + 16;
        watched = reallocate(watched, capacity * sizeof *watched);
        handlers = reallocate(handlers, capacity * sizeof *handlers);
    }
    watched[count] = (struct pollfd){.fd = fd, .events = events};
    handlers[count++] = (struct handler){callback, context};
}

void loop_wake_within(int64_t milliseconds) {
    int wanted = (int)MIN(MAX(milliseconds, 0), INT_MAX);
    if (timeout < 0 || wanted < timeout) timeout = wanted;
}

void loop_wait(void) {
    int ready = poll(watched, count, timeout);
    size_t total = count;
    count = 0;
    timeout = -1;
    for (size_t i = 0; ready > 0 && i < total; i++)
        if (watched[i].revents && handlers[i].callback) handlers[i].callback(handlers[i].context);
}
