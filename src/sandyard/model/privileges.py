"""The capabilities that a sandbox's root has, each with its number in Linux."""

from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import AfterValidator

FEW = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "NET_BIND_SERVICE": 10,
    "SYS_CHROOT": 18,
}
DOCKERS = FEW | {"SETPCAP": 8, "NET_RAW": 13, "MKNOD": 27, "AUDIT_WRITE": 29, "SETFCAP": 31}
# In a user namespace, the further ones reach only the sandbox's own files, processes and network.
ADDABLE = DOCKERS | {
    "DAC_READ_SEARCH": 2,
    "NET_BROADCAST": 11,
    "NET_ADMIN": 12,
    "IPC_LOCK": 14,
    "IPC_OWNER": 15,
    "SYS_PTRACE": 19,
    "SYS_NICE": 23,
    "SYS_RESOURCE": 24,
}
_NEVER_GIVEN = """
    LINUX_IMMUTABLE SYS_MODULE SYS_RAWIO SYS_PACCT SYS_ADMIN SYS_BOOT SYS_TIME SYS_TTY_CONFIG LEASE AUDIT_CONTROL
    MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE
""".split()  # noqa: SIM905


def _read_name(text: str) -> str:
    if (name := text.upper().removeprefix("CAP_")) not in ("ALL", *ADDABLE, *_NEVER_GIVEN):
        raise ValueError(f"{text[:40]!r} is no capability; write one such as NET_RAW")
    return name


Capability = Annotated[str, AfterValidator(_read_name)]


def changed(usual: Mapping[str, int], added: Iterable[str], dropped: Iterable[str]) -> dict[str, int]:
    """Apply Compose's `cap_add` and `cap_drop`. As on Docker, one that is in both is kept."""
    gone = set(dropped)
    kept = {} if "ALL" in gone else {name: number for name, number in usual.items() if name not in gone}
    return kept | {name: ADDABLE[name] for name in added}


def mask(capabilities: Mapping[str, int]) -> int:
    return sum(1 << number for number in capabilities.values())
