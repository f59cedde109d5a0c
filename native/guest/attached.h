/* Runs the guest in a container that Sandyard did not make, from a folder that holds only the program and its key. The
 * server reads one line from each of these, which starts with "sandyard: ". */
#ifndef SANDYARD_ATTACHED_H
#define SANDYARD_ATTACHED_H

#include <stdbool.h>

/* Makes the key, and returns it in a process of a new session. The caller's own process waits for that one. */
char *attached_start(const char *folder);

/* Says who the guest is and where commands start, and lets go of the stream that it was started on. */
bool attached_announce(void);

/* Ends a guest whose files were removed, once nobody is connected, since nobody could join it again. */
void attached_turn(void);

/* Returns NULL unless the folder has a key of this user's. */
char *attached_key(const char *folder);

bool attached_check(const char *folder);
bool attached_remove(const char *folder);

#endif
