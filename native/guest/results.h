/* Saves the commands' results when a sandbox ends, in case no server has recorded them. docs/protocol.md has the
 * format. */
#ifndef SANDYARD_RESULTS_H
#define SANDYARD_RESULTS_H

#include <stdint.h>

/* Sets where the results go: a descriptor's number, a path, or NULL for nowhere. At most `output_limit` bytes of output
 * go there. */
void results_setup(const char *destination, uint64_t output_limit);

void results_note_server_gone(void);

/* Kills the workload, writes the results that no server may have recorded, and exits. */
_Noreturn void results_save_and_exit(int code);

#endif
