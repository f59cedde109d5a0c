"""The capabilities that a sandbox's root has, each with its number in Linux."""

from collections.abc import Mapping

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


def mask(capabilities: Mapping[str, int]) -> int:
    return sum(1 << number for number in capabilities.values())
