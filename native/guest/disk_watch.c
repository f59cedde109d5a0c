#include "disk_watch.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../common/system.h"
#include "disk_usage.h"
#include "log.h"
#include "loop.h"
#include "preallocation.h"
#include "process.h"
#include "workload.h"

enum { MIN_INTERVAL_MS = 2, MAX_INTERVAL_MS = 1000, MIN_QUIET_INTERVAL_MS = 16 };
enum { MAX_KILLS = 3, GRANT_TIMEOUT_MS = 100 };

/* The reserve is a quarter of the disk, up to this. */
static const int64_t MAX_RESERVE[RESOURCES] = {512 << 20, 32768};

/* A sandbox is expected to take at most this much in a millisecond. That sets how often the disk is checked. */
static const int64_t MAX_GROWTH_RATE[RESOURCES] = {4 << 20, 200};

static int64_t floors[RESOURCES];
static bool enabled, was_busy;
static struct space space; /* This is the result of the last check. */
static int64_t interval_ms = MIN_INTERVAL_MS, next_check;
static int64_t granted, granted_at; /* `fallocate` was granted these bytes, and has yet to be seen to take them. */

/* This records what the sandbox has used since the disk ran low. */
static struct account {
    bool open;
    uint64_t progress;
    int64_t used[RESOURCES];       /* It used this much at the last measurement. */
    int64_t growth[RESOURCES];     /* It had grown by this much at the last measurement. */
    int64_t unmeasured[RESOURCES]; /* The disk has lost this much since then, while this sandbox ran. */
    int64_t growth_at_kill[RESOURCES];
    int kills; /* The sandbox is a hog if this is above 0. */
} account;

void disk_watch_option(const char *name, const char *value) {
    if (!strcmp(name, "--min-free-bytes")) floors[BYTES] = atoll(value);
    if (!strcmp(name, "--min-free-inodes")) floors[INODES] = atoll(value);
    if (!strcmp(name, "--backing-file")) disk_set_backing_file(value);
    if (!strcmp(name, "--disk-folder"))
        disk_add_folder(*value == '/' ? open(value, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : atoi(value));
}

void disk_watch_setup(void) {
    enabled = disk_read_space(&space);
    if (enabled) preallocation_setup();
}

static int64_t reserve(enum resource resource) { return MIN(space.total[resource] / 4, MAX_RESERVE[resource]); }
static int64_t above_floor(enum resource resource) { return space.free[resource] - floors[resource]; }
static bool is_low(enum resource resource) {
    return space.total[resource] && above_floor(resource) < reserve(resource);
}

/* Even below the floor, where something other than a sandbox can bring the disk, a sandbox may write a little. */
static int64_t share(enum resource resource) {
    return MAX(above_floor(resource) / 4, MIN(space.free[resource], reserve(resource)) / 32);
}

static int64_t allowed_growth(enum resource resource) {
    if (!account.kills) return share(resource);
    return MAX(account.growth_at_kill[resource] + share(resource) / 16, share(resource));
}

static bool may_exceed(enum resource resource, int64_t more) {
    return is_low(resource) && account.growth[resource] + more > allowed_growth(resource);
}

/* Growth counts only as far as the disk lost room while this sandbox ran, since others may write to its volumes. */
static void measure(void) {
    struct usage usage = disk_measure((int64_t[]){share(BYTES) / 4, share(INODES) / 4});
    struct space before = space;
    disk_read_space(&space);
    for (enum resource each = 0; each < RESOURCES; each++) {
        int64_t lost = account.unmeasured[each] + MAX(before.free[each] - space.free[each], 0);
        int64_t grown = MIN(usage.used[each] - account.used[each], lost);
        /* Near the floor, a sandbox that may be hiding files is charged for the disk's loss. It is charged only half,
         * so that a hog whose files are visible is killed first. */
        if (!usage.complete && above_floor(each) < reserve(each) / 3) grown = MAX(grown, lost / 2);
        account.growth[each] = account.open ? MAX(account.growth[each] + grown, 0) : 0;
        account.growth_at_kill[each] = MIN(account.growth_at_kill[each], account.growth[each]);
        account.used[each] = usage.used[each];
        account.unmeasured[each] = 0;
    }
    account.open = true;
}

static void enforce_share(void) {
    if (may_exceed(BYTES, 0) || may_exceed(INODES, 0)) {
        processes_kill_all(STATUS_OUT_OF_DISK);
        workload_kill();
        account.kills++;
        /* What it wrote between the measurement and its death counts toward this kill, and not the next. */
        measure();
        memcpy(account.growth_at_kill, account.growth, sizeof account.growth);
        return;
    }
    for (enum resource each = 0; each < RESOURCES; each++)
        if (is_low(each) && account.growth[each] > share(each) / 2) return;
    account.kills = 0;
}

/* Checks are frequent while the disk is filling and nearly low, and back off while it is not. */
static void schedule_check(bool filling) {
    interval_ms = MIN(filling ? MAX_INTERVAL_MS : 2 * interval_ms, MAX_INTERVAL_MS);
    for (enum resource each = 0; each < RESOURCES; each++) {
        int64_t left = above_floor(each);
        int64_t margin = filling ? MAX(left - reserve(each), 0) + left / 16 : left / 2;
        int64_t shortest = filling ? MIN_INTERVAL_MS : MIN_QUIET_INTERVAL_MS;
        if (space.total[each]) interval_ms = MIN(interval_ms, MAX(margin / MAX_GROWTH_RATE[each], shortest));
    }
    next_check = clock_ms(CLOCK_MONOTONIC) + interval_ms;
}

static void check_disk(void) {
    struct space before = space;
    disk_read_space(&space);
    bool filling = space.free[BYTES] < before.free[BYTES] || space.free[INODES] < before.free[INODES];
    granted = MAX(granted - MAX(before.free[BYTES] - space.free[BYTES], 0), 0);
    if (!is_low(BYTES) && !is_low(INODES)) {
        account = (struct account){0};
    } else if (!account.open) {
        account.progress = workload_progress();
        measure();
    } else if (filling) {
        uint64_t progress = workload_progress();
        filling = was_busy && progress != account.progress;
        account.progress = progress;
        for (enum resource each = 0; filling && each < RESOURCES; each++)
            account.unmeasured[each] += MAX(before.free[each] - space.free[each], 0);
        if (filling &&
            (may_exceed(BYTES, account.unmeasured[BYTES]) || may_exceed(INODES, account.unmeasured[INODES]))) {
            measure();
            enforce_share();
        }
    }
    /* The guest writes the logs, so they are limited separately and never make a sandbox a hog. */
    if (account.open) logs_limit_growth((uint64_t)share(BYTES) / 2, (uint64_t)share(INODES) / 2);
    else logs_lift_limit();
    schedule_check(filling);
}

void disk_watch_turn(void) {
    if (!enabled) return;
    bool busy = workload_exists();
    /* One more check follows the last process's end. After that, an idle sandbox costs nothing. */
    if (busy ? clock_ms(CLOCK_MONOTONIC) >= next_check : was_busy && account.open) check_disk();
    was_busy = busy;
    if (busy) loop_wake_within(next_check - clock_ms(CLOCK_MONOTONIC));
    preallocation_turn();
}

/* A hog may have freed its files since it was last measured. */
static void check_before_writing(void) {
    if (!enabled) return;
    check_disk();
    if (account.kills) {
        measure();
        enforce_share();
    }
    schedule_check(true);
    was_busy = true;
}

bool disk_admits_command(void) {
    check_before_writing();
    if (account.kills >= MAX_KILLS) return fail_with(EFBIG);
    return true;
}

bool interrupt_write_of_hog(struct channel *channel) {
    if (account.kills) channel_fail(channel, SUBJECT_RESOURCES, EFBIG);
    return account.kills;
}

bool refuse_write_of_hog(struct channel *channel) {
    check_before_writing();
    return interrupt_write_of_hog(channel);
}

static bool can_spare(int64_t wanted) {
    int64_t spare = above_floor(BYTES) - reserve(BYTES);
    if (!space.total[BYTES] || wanted <= spare) return true;
    return wanted - MAX(spare, 0) + account.growth[BYTES] <= MIN(allowed_growth(BYTES), reserve(BYTES) / 4);
}

/* Earlier calls may not have taken their bytes yet, and may never take them. If that decides the answer, this waits
 * briefly for them. */
bool disk_admits_bytes(uint64_t size) {
    int64_t wanted = (int64_t)MIN(size, 1ULL << 60);
    check_disk();
    while (can_spare(wanted) && !can_spare(wanted + granted)) {
        if (clock_ms(CLOCK_MONOTONIC) - granted_at < GRANT_TIMEOUT_MS) usleep(1000);
        else granted = 0;
        check_disk();
    }
    if (!can_spare(wanted)) return false;
    granted = MIN(granted + wanted, 1LL << 60);
    granted_at = clock_ms(CLOCK_MONOTONIC);
    return true;
}
