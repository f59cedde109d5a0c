"""libFuzzer on what the guest parses, under ASan and UBSan, each in a sandbox. TEST_FUZZ_RUNS makes it longer."""

import os
import re
import struct

import pytest

from sandyard.guest.protocol import HEADER, Frame, Operation, blob, text, texts, u8, u32, u64
from support.engines import run
from support.harness import REPO

pytestmark = [pytest.mark.fuzz, pytest.mark.timeout(3600)]

RUNS = int(os.environ.get("TEST_FUZZ_RUNS", "10000"))
GUEST = {path.stem for path in (REPO / "native/guest").glob("*.c")}


def frame(channel, kind, *fields):
    return HEADER.pack(len(b"".join(fields)), channel, kind) + b"".join(fields)


def session(shell, terminal):
    command = u8(shell), texts(["echo hi"]), texts(["A=1234567890123456789012345"]), text("/"), text("0")
    calls = [
        (Operation.START, text("p"), *command, u64(1000), u64(100), u32(terminal), u8(1), blob(b"in")),
        (Operation.STDIN, text("p"), u64(2), u64(3), u8(1)),
        (Operation.OUTPUT, text("p"), u64(0), u8(1), u64(1 << 40)),
        (Operation.WAIT, text("p")),
        (Operation.RESIZE, text("p"), u32(0x10001)),
        (Operation.STAT, text("0"), text("/"), text("/")),
        (Operation.RELAY,),
        (Operation.TAKE, u32(1), u8(0)),
        (Operation.DIAL, u8(1), blob(bytes([127, 0, 0, 1])), u32(9)),
        (Operation.LINK, u32(1)),
        (Operation.PAUSE, u8(1)),
        (Operation.LIFETIME, u64(5)),
        (Operation.SIGNAL, text("p"), u8(9)),
    ]
    opens = [frame(number, Frame.OPEN, u8(code), *fields) for number, (code, *fields) in enumerate(calls)]
    rest = frame(1, Frame.DATA, b"abc"), frame(2, Frame.CREDIT, u32(0)), frame(1, Frame.END), frame(3, Frame.CANCEL)
    return b"".join([*opens[:4], *rest, *opens[4:]])


def entry(kind, depth, name=b"", target=b""):
    contents = blob(b"data") + u32(0) + bytes(32) if kind == "f" else bytes(32) if kind == "e" else b""
    return struct.pack("<BIIqHH", ord(kind), depth, 0o755, 1, len(name), len(target)) + name + target + contents


TREE = entry("d", 0) + entry("d", 1, b"a") + entry("f", 2, b"b") + entry("l", 1, b"c", b"a") + entry("e", 0)
TARGETS = {
    "frames": (GUEST - {"main", "process", "spawn"}, [session(0, 0), session(1, 0), session(0, 0x500018)]),
    "tree": ({"wire"}, [TREE, entry("f", 0) + entry("e", 0)]),
    "dns": ({"dns"}, [b"id\1\0\0\1" + bytes(6) + b"\1a\3org\0\0\1\0\1"]),
    "users": ({"user"}, [b"root:x:0:0::/root:/bin/sh\na:x:1:1::/home/a:\n" + b"g:x:5:b,a\n" * 70]),
}


@pytest.mark.parametrize(("name", "least_edges"), [("frames", 400), ("tree", 120), ("dns", 25), ("users", 50)])
def test_no_input_breaks_the_guest(box, scratch, name, least_edges):
    parts, seeds = TARGETS[name]
    sources = [f"tests/fuzz/{name}.c", "native/common/system.c", "native/common/folders.c", "native/common/netlink.c"]
    sources += [f"native/guest/{part}.c" for part in sorted(parts)]
    flags = "-g", "-O1", "-D_GNU_SOURCE", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"
    wrapped = {"frames": ["-Wl,--wrap=fork"], "tree": ["-Datexit=no_atexit"]}.get(name, [])
    run("clang", *flags, "-Wall", "-Werror", *wrapped, *sources, "-o", scratch / name, cwd=REPO)
    box.extend("1h")
    box.files.upload(scratch / name, name)
    for number, seed in enumerate(seeds):
        box.files.write(f"corpus/{number}", seed)
    options = "-seed=1", f"-runs={RUNS}", "-max_len=20000", "-timeout=20", "-rss_limit_mb=1800"
    result = box.exec([f"./{name}", *options, "corpus"], env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert result.ok, result.stderr[-5000:]
    edges = int(re.search(r"DONE +cov: (\d+)", result.stderr)[1])
    print(f"{name}: {RUNS} inputs, {edges} edges")
    assert edges > least_edges
