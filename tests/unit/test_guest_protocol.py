"""The two ends agree on their numbers and features, and the server survives a guest that breaks the protocol."""

import asyncio
import re
import subprocess
from contextlib import suppress
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandyard import ErrorCode, SandyardError
from sandyard.backends.linux import syscalls
from sandyard.binaries import host_arch
from sandyard.guest import protocol
from sandyard.guest.client import GuestPlane
from sandyard.guest.protocol import HEADER, Feature, Frame, Operation, Subject, text, texts, u8, u32
from sandyard.model.plane import Context, Launch, PlaneLostError, UnknownProcessError
from support.harness import REPO


def c_values(include, expressions, folder):
    prints = "".join(f'printf("%ld\\n", (long){expression});\n' for expression in expressions)
    (folder / "values.c").write_text(f"#include <stdio.h>\n#include {include}\nint main(void) {{\n{prints}}}\n")
    subprocess.run(["cc", folder / "values.c", "-o", folder / "values"], check=True)
    return list(map(int, subprocess.check_output([folder / "values"]).split()))


def test_both_ends_use_the_same_numbers(tmp_path):
    ours = {name: getattr(protocol, name) for name in ("MAX_PAYLOAD", "WINDOW", "FRAME_COST", "FIRST_RELAYED_LINK")}
    for prefix, kind in (("FRAME", Frame), ("OP", protocol.Operation), ("SUBJECT", protocol.Subject)):
        ours |= {f"{prefix}_{member.name}": member.value for member in kind}
    ours |= {"PROTOCOL_VERSION": protocol.VERSION, "FRAME_HEADER": HEADER.size}
    assert c_values(f'"{REPO}/native/guest/protocol.h"', ours, tmp_path) == list(ours.values())


def test_the_allow_list_has_the_kernels_numbers(tmp_path):
    macros = subprocess.check_output(["cc", "-E", "-dM", "-"], input="#include <asm/unistd.h>", text=True)
    known = set(re.findall(r"#define __NR_(\w+)", macros))
    ours = {name: number for name, number in syscalls.allowed(host_arch()).items() if name in known}
    assert len(ours) > 200
    assert c_values("<asm/unistd.h>", [f"__NR_{name}" for name in ours], tmp_path) == list(ours.values())


def frame(kind, payload, channel=1):
    return HEADER.pack(len(payload), channel, kind) + payload


@pytest.mark.parametrize(
    "nonsense",
    [
        HEADER.pack(1 << 31, 1, Frame.DATA),
        frame(99, b""),
        frame(Frame.DONE, b"short"),
        frame(Frame.DONE, b"\xff" * 42),
        frame(Frame.FAIL, b""),
        frame(Frame.CREDIT, u32(1 << 30)),
        frame(Frame.DATA, bytes(100_000)) * 20,
        frame(Frame.DATA, b"") * 10_000,
    ],
    ids=range(8),
)
async def test_nonsense_from_a_guest_costs_only_its_connection(nonsense):
    source, sink = asyncio.StreamReader(), Mock(["write", "close"])
    source.feed_data(frame(Frame.HELLO, u32(protocol.VERSION) + text("boot"), 0))
    plane = await GuestPlane.open(source, sink)
    asyncio.get_running_loop().call_soon(source.feed_data, nonsense)
    with pytest.raises(PlaneLostError):
        await asyncio.wait_for(plane.signal("process", 9), 10)
    assert (plane.closed, sink.close.called, bool(plane.protocol_error)) == (True, True, True)


def test_the_guest_announces_every_feature_that_the_server_knows():
    [names] = re.findall(r"#define PROTOCOL_FEATURES ((?:.*\\\n)*.*)", (REPO / "native/guest/protocol.h").read_text())
    assert re.findall(r'"(.*?)"', names) == list(Feature)


async def greeted(after_boot_id, version=1):
    source, sink = asyncio.StreamReader(), Mock(["write", "close"])
    source.feed_data(frame(Frame.HELLO, u32(version) + text("boot") + after_boot_id, 0))
    return await GuestPlane.open(source, sink), source, sink


async def test_a_later_guest_may_announce_more():
    plane, source, sink = await greeted(texts(["time-travel", *Feature]) + b"a later field", version=7)
    asyncio.get_running_loop().call_soon(source.feed_data, frame(Frame.DONE, b""))
    await plane.give("/data", "ada")
    assert sink.write.call_args.args[0][HEADER.size] == Operation.GIVE
    plane.close()


@pytest.mark.parametrize(
    "call",
    [
        lambda plane: plane.give("/data", "ada"),
        lambda plane: plane.set_times("/data", [("/data/file", 1)]),
        lambda plane: plane.set_access("/", 0o755, 0, 0),
    ],
)
@pytest.mark.parametrize("announces", [True, False])
async def test_a_feature_that_the_guest_lacks_is_refused_and_costs_nothing_else(call, announces):
    plane, source, sink = await greeted(texts(["time-travel"]) if announces else b"")
    if not announces:
        unknown = frame(Frame.FAIL, u8(Subject.REQUEST) + u8(0) + u32(38) + text(""))
        asyncio.get_running_loop().call_soon(source.feed_data, unknown)
    with pytest.raises(SandyardError, match="create a new sandbox") as caught:
        await call(plane)
    assert (caught.value.code, caught.value.subtype) == (ErrorCode.UNSUPPORTED, "guest_too_old")
    assert (sink.write.called, plane.closed) == (not announces, False)
    plane.close()


@pytest.mark.parametrize(("after_boot_id", "version"), [(b"", 0), (b"x", 1), (u32(1 << 31) + text("give"), 1)])
async def test_a_malformed_greeting_is_rejected(after_boot_id, version):
    with pytest.raises(PlaneLostError):
        await greeted(after_boot_id, version)


async def _nothing():
    yield b"x"


async def _all(items):
    return [item async for item in items]


HERE = Context("0", "/")
CALLS = [
    lambda plane: _all(plane.follow("p", Launch("true", HERE, {}, None, 1, b"", False))),
    lambda plane: _all(plane.output("p", 0, follow=True)),
    lambda plane: plane.write_stdin("p", b"x", offset=None, close=True),
    lambda plane: plane.signal("p", 9),
    lambda plane: plane.set_paused(True),
    lambda plane: plane.put(HERE, "f", _nothing()),
    lambda plane: _all(plane.get(HERE, "f", file_only=False)),
    lambda plane: plane.stat(HERE, "f"),
    lambda plane: plane.entries(HERE, "f", None, 3),
    lambda plane: _all(plane.watch(HERE, "f", recursive=True)),
]


def numbers(size):
    edges = st.integers(0, 8) | st.sampled_from([*b"cdfr", 2 ** (8 * size - 1), 256**size - 1])
    return (edges | st.integers(0, 256**size - 1)).map(lambda number: number.to_bytes(size, "little"))


def record(*sizes):
    """Fields of these sizes, where 0 is a text."""
    return st.tuples(*(numbers(size) if size else st.binary(max_size=9).map(protocol.blob) for size in sizes)).map(
        b"".join
    )


payloads = st.one_of(
    st.binary(max_size=60),
    record(1, 1, 4, 4, 8, 8, 8, 8),
    record(1, 4, 4, 4, 8, 8, 0, 0),
    record(1, 1, 4, 0),
    record(1, 8, 0),
    record(1, 0),
    record(4),
)
kinds = st.sampled_from([Frame.DATA, Frame.DATA, Frame.DONE, Frame.FAIL, Frame.CREDIT]) | st.integers(0, 9)


@settings(max_examples=1500)
@given(st.sampled_from(CALLS), st.lists(st.builds(frame, kinds, payloads, st.sampled_from([1, 1, 1, 2])), max_size=5))
def test_whatever_a_guest_answers_a_call_ends_in_a_result_or_an_error_of_the_contract(call, frames):
    async def answer():
        source = asyncio.StreamReader()
        source.feed_data(frame(Frame.HELLO, u32(protocol.VERSION) + text("boot"), 0))
        plane = await GuestPlane.open(source, Mock(["write", "close"]))
        asyncio.get_running_loop().call_soon(lambda: (source.feed_data(b"".join(frames)), source.feed_eof()))
        with suppress(PlaneLostError, SandyardError, UnknownProcessError):
            async with asyncio.timeout(10):
                await call(plane)
        await plane.wait_closed()
        assert plane.closed

    asyncio.run(answer())
