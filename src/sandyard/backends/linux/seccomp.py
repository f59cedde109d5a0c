"""Compiles the allow-list into a classic BPF program."""

import struct
from functools import cache

from sandyard.backends.linux import syscalls

AUDIT_ARCH = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7, "i386": 0x40000003}

_LOAD, _JUMP, _EQUAL, _AT_LEAST, _ANY_BIT, _RETURN = 0x20, 0x05, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCH, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _SKIP, _EPERM, _ENOSYS = 0x7FFF0000, 0x50000, 0x50001, 0x50026
_EOPNOTSUPP, _EAFNOSUPPORT = 0x5005F, 0x50061

# Calls from here on are recent enough that programs fall back when they seem to be missing. That matters for
# clone3, whose flags a filter cannot read.
_FIRST_RECENT = 424

_NAMESPACE_FLAGS = 0x7E020000
_NEW_TIME_NAMESPACE = 0x80  # in clone's flags this bit is part of the exit signal
_FAMILIES = (1, 2, 10, 16)  # Unix, IPv4, IPv6, netlink. Notably not vsock, which ignores network namespaces.
_PACKET_FAMILY = 17
# All that i386's socketcall can do but make a socket, whose family lies in memory where a filter cannot read it.
_SOCKETCALLS = (*range(2, 8), *range(9, 21))
_PERSONALITIES = (0, 8, 0x20000, 0x20008, 0x40000, 0xFFFFFFFF)
# The index of each one's user, which its group follows.
_CHOWNS = {"chown": 1, "fchown": 1, "lchown": 1, "chown32": 1, "fchown32": 1, "lchown32": 1, "fchownat": 2}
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


def _fake_chown(owner_argument: int, id_count: int) -> list[_Instruction]:
    """Let a chown through if its user and group both exist or are unchanged. Any other does nothing, and succeeds."""
    tests = []
    for index in (owner_argument, owner_argument + 1):
        load = _LOAD, 0, 0, _FIRST_ARGUMENT + 8 * index
        tests += [load, (_AT_LEAST, 0, 2, id_count), (_EQUAL, 1, 0, _UNCHANGED), _give(_SKIP)]
    return [*tests, _give(_ALLOW)]


def _rules(arch: str, families: tuple[int, ...], id_count: int | None) -> list[_Instruction]:
    """Compile the rules for the calls of one architecture."""
    numbers = syscalls.allowed(arch)
    first_argument = _LOAD, 0, 0, _FIRST_ARGUMENT
    tests = {
        "clone": [first_argument, *_no_bit_of(_NAMESPACE_FLAGS)],
        "unshare": [first_argument, *_no_bit_of(_NAMESPACE_FLAGS | _NEW_TIME_NAMESPACE)],
        "socket": [first_argument, *_one_of(families, _EAFNOSUPPORT)],
        "socketpair": [first_argument, *_one_of(families, _EAFNOSUPPORT)],
        "socketcall": [first_argument, *_one_of(_SOCKETCALLS, _ENOSYS)],
        "personality": [first_argument, *_one_of(_PERSONALITIES, _EPERM)],
    }
    if arch == "i386":  # the guest's check of how much it would take is only for the native call
        tests["fallocate"] = [_give(_EOPNOTSUPP)]
    if id_count:
        tests |= {name: _fake_chown(owner_argument, id_count) for name, owner_argument in _CHOWNS.items()}
    program = [(_LOAD, 0, 0, _NUMBER)]
    for name, test in tests.items():
        if name in numbers:
            program += [(_EQUAL, 0, len(test), numbers[name]), *test]

    allowed = set(numbers.values())
    runs: list[tuple[int, int]] = []
    for number in range(max(allowed) + 2):
        refusal = _EPERM if number < _FIRST_RECENT else _ENOSYS
        action = _ALLOW if number in allowed else refusal
        if not runs or runs[-1][1] != action:
            runs.append((number, action))
    return program + _search(runs)


@cache
def compile_filter(arch: str, *, like_docker: bool = False, id_count: int | None = None) -> bytes:
    """Compile the filter. `like_docker` adds packet sockets, and 32-bit programs on x86.

    With `id_count` the sandbox has only so many IDs, and a chown to any other is faked, or dpkg, tar and cp would die.
    A change of a process's own user is never faked: it would go on as root while it believed otherwise.
    """
    families = (*_FAMILIES, _PACKET_FAMILY) if like_docker else _FAMILIES
    program = [(_LOAD, 0, 0, _ARCH)]
    for each in (arch, "i386") if like_docker and arch == "x86_64" else (arch,):
        rules = _rules(each, families, id_count)
        program += [(_EQUAL, 1, 0, AUDIT_ARCH[each]), (_JUMP, 0, 0, len(rules)), *rules]
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in [*program, _give(_ENOSYS)])
