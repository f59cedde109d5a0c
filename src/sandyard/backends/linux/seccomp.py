"""Compiles the allow-list into a classic BPF program."""

import struct
from functools import cache

from sandyard.backends.linux import syscalls

AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

_LOAD, _EQUAL, _AT_LEAST, _ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCH, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _SKIP, _EPERM, _ENOSYS, _EAFNOSUPPORT = 0x7FFF0000, 0x50000, 0x50001, 0x50026, 0x50061

# Calls from here on are recent enough that programs fall back when they seem to be missing. That matters for
# clone3, whose flags a filter cannot read.
_FIRST_RECENT = 424

_NAMESPACE_FLAGS = 0x7E020000
_NEW_TIME_NAMESPACE = 0x80  # in clone's flags this bit is part of the exit signal
_FAMILIES = (1, 2, 10, 16)  # Unix, IPv4, IPv6, netlink. Notably not vsock, which ignores network namespaces.
_PERSONALITIES = (0, 8, 0x20000, 0x20008, 0x40000, 0xFFFFFFFF)
_CHOWNS = {"chown": 1, "fchown": 1, "lchown": 1, "fchownat": 2}  # the index of each one's user, which its group follows
_UNCHANGED = 0xFFFFFFFF

_Instruction = tuple[int, int, int, int]


def _give(action: int) -> _Instruction:
    return _RETURN, 0, 0, action


def _no_bit_of(mask: int) -> list[_Instruction]:
    return [(_ANY_BIT, 0, 1, mask), _give(_EPERM), _give(_ALLOW)]


def _one_of(values: tuple[int, ...], refusal: int) -> list[_Instruction]:
    tests = [(_EQUAL, len(values) - index, 0, value) for index, value in enumerate(values)]
    return [*tests, _give(refusal), _give(_ALLOW)]


def _search(runs: list[tuple[int, int]]) -> list[_Instruction]:
    """Compile a binary search over (first number, action) runs."""
    if len(runs) == 1:
        return [_give(runs[0][1])]
    middle = len(runs) // 2
    below = _search(runs[:middle])
    return [(_AT_LEAST, len(below), 0, runs[middle][0]), *below, *_search(runs[middle:])]


def _fake_chown(owner_argument: int) -> list[_Instruction]:
    """Let a chown through if its user and group are both root or unchanged. Any other does nothing, and succeeds."""
    tests = []
    for index in (owner_argument, owner_argument + 1):
        load = _LOAD, 0, 0, _FIRST_ARGUMENT + 8 * index
        tests += [load, (_EQUAL, 2, 0, 0), (_EQUAL, 1, 0, _UNCHANGED), _give(_SKIP)]
    return [*tests, _give(_ALLOW)]


@cache
def compile_filter(arch: str, *, only_root: bool = False) -> bytes:
    """Compile the filter. With `only_root` the sandbox has no other ID, so chown is faked, or dpkg, tar and cp would
    die. A change of a process's own user is never faked: it would go on as root while it believed otherwise."""
    numbers = syscalls.allowed(arch)
    program = [(_LOAD, 0, 0, _ARCH), (_EQUAL, 1, 0, AUDIT_ARCH[arch]), _give(_ENOSYS), (_LOAD, 0, 0, _NUMBER)]
    for name, test in {
        "clone": _no_bit_of(_NAMESPACE_FLAGS),
        "unshare": _no_bit_of(_NAMESPACE_FLAGS | _NEW_TIME_NAMESPACE),
        "socket": _one_of(_FAMILIES, _EAFNOSUPPORT),
        "socketpair": _one_of(_FAMILIES, _EAFNOSUPPORT),
        "personality": _one_of(_PERSONALITIES, _EPERM),
    }.items():
        program += [(_EQUAL, 0, len(test) + 1, numbers[name]), (_LOAD, 0, 0, _FIRST_ARGUMENT), *test]
    for name, owner_argument in _CHOWNS.items():
        if only_root and name in numbers:
            test = _fake_chown(owner_argument)
            program += [(_EQUAL, 0, len(test), numbers[name]), *test]

    allowed = set(numbers.values())
    runs: list[tuple[int, int]] = []
    for number in range(max(allowed) + 2):
        refusal = _EPERM if number < _FIRST_RECENT else _ENOSYS
        action = _ALLOW if number in allowed else refusal
        if not runs or runs[-1][1] != action:
            runs.append((number, action))
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in program + _search(runs))
