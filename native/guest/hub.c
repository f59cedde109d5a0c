#include "hub.h"

#include <net/if.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

enum { CHECK_INTERVAL_SECONDS = 10, IDLE_CHECKS = 12 };

static bool has_service(void) {
    struct if_nameindex *all = if_nameindex();
    if (!all) return true;
    bool found = false;
    for (struct if_nameindex *one = all; one->if_name; one++) found = found || !strncmp(one->if_name, "veth", 4);
    if_freenameindex(all);
    return found;
}

void hub_wait(void) {
    for (int idle = 0; idle < IDLE_CHECKS; idle = has_service() ? 0 : idle + 1) sleep(CHECK_INTERVAL_SECONDS);
}
