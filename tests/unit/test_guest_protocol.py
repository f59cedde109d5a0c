"""The two ends' constants, and a stand-in for a guest that talks nonsense."""

import asyncio
import re
import subprocess
from unittest.mock import Mock

import pytest

from sandyard.backends.local import syscalls
from sandyard.binaries import host_arch
from sandyard.guest import protocol
from sandyard.guest.client import GuestPlane
from sandyard.guest.protocol import HEADER, Frame, text, u32
from sandyard.model.plane import PlaneLostError
from support.harness import REPO


def c_values(include, expressions, folder):
    prints = "".join(f'printf("%ld\\n", (long){expression});\n' for expression in expressions)
    (folder / "values.c").write_text(f"#include <stdio.h>\n#include {include}\nint main(void) {{\n{prints}}}\n")
    subprocess.run(["cc", folder / "values.c", "-o", folder / "values"], check=True)
    return list(map(int, subprocess.check_output([folder / "values"]).split()))


def test_both_ends_use_the_same_numbers(tmp_path):
    ours = {name: getattr(protocol, name) for name in ("MAX_PAYLOAD", "WINDOW", "FRAME_COST")}
    for prefix, kind in (("FRAME", Frame), ("OP", protocol.Operation), ("ABOUT", protocol.Subject)):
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
    source, sink = asyncio.StreamReader(), Mock()
    source.feed_data(frame(Frame.HELLO, u32(protocol.VERSION) + text("boot"), 0))
    plane = await GuestPlane.open(source, sink)
    asyncio.get_running_loop().call_soon(source.feed_data, nonsense)
    with pytest.raises(PlaneLostError):
        await asyncio.wait_for(plane.signal("process", 9), 10)
    assert (plane.closed, sink.close.called) == (True, True)
