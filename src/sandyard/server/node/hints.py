"""Explains a command's failure where it comes from a way in which a sandbox differs from Docker."""

import re

SCANNED_BYTES = 4096

_SEE = "see docs/from-docker.md"
_HINTS = {
    rb"(mknod: [^\n]{0,300}|Cannot mknod): Operation not permitted": (
        "this sandbox cannot make device nodes, which no user namespace allows; link to one in /dev instead"
    ),
    rb'sudo: (The "no new privileges" flag is set|effective uid is not 0|[^\n]{0,100} must be owned by uid 0)': (
        "programs gain no privileges in this sandbox; run the command as root, or create the sandbox with "
        "--new-privileges (no_new_privileges=False)"
    ),
    rb": Value too large for defined data type": (
        "if that is in a folder of the host, only the image's USER can write there, "
        "and only files with that folder's owner and group"
    ),
    rb"/proc/1/fd/[12]: Permission denied": "this backend cannot pass writes to process 1 on to the main process's log",
}


def hint_for(last_output: bytes) -> str | None:
    return next((f"{hint}; {_SEE}" for pattern, hint in _HINTS.items() if re.search(pattern, last_output)), None)
