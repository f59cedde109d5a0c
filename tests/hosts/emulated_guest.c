/* Takes the guest's place, and runs GUEST under EMULATOR. The launcher cannot start a script. */
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

int main(int argc, char **argv) {
    char **longer = calloc((size_t)argc + 2, sizeof *longer);
    /* The emulator refuses this call, and the setting outlasts an exec. */
    if (!longer || prctl(PR_SET_CHILD_SUBREAPER, 1) < 0) return 127;
    longer[0] = EMULATOR;
    longer[1] = GUEST;
    memcpy(longer + 2, argv + 1, (size_t)(argc - 1) * sizeof *argv);
    execv(EMULATOR, longer);
    return 127;
}
