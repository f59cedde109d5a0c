"""Tests of a backend that declares `images`. Those that run a program need a static BusyBox to build from."""

import secrets
import shutil
import struct
import subprocess
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from sandyard import SandyardError
from sandyard.model.request import Isolation
from sandyard.testing.images import Member, image_of, tar_of
from sandyard.testing.target import Target

Build = Callable[..., str]
_MAY_READ_ALL = struct.pack("<5I", 0x02000001, 1 << 1, 0, 0, 0).decode()  # cap_dac_override=ep
_ACCOUNTS = Member("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/home/app:/bin/sh\n")


@pytest.fixture
def build(target: Target) -> Build:
    target.need(target.can.images, "images")
    target.need(target.can.stored_images, "images from the store")

    def imported(*layers: bytes, arch: str = target.can.arch, **settings: Any) -> str:
        name = f"conformance:{secrets.token_hex(4)}"
        return target.client.images.import_(image_of(layers, arch, **settings), name, arch=arch).name

    return imported


@pytest.fixture(scope="session")
def busybox(pytestconfig: pytest.Config) -> bytes:
    path = pytestconfig.getoption("busybox") or shutil.which("busybox")
    if not path or (
        not pytestconfig.getoption("busybox")
        and b"=>" in subprocess.run(["ldd", path], capture_output=True, check=False).stdout
    ):
        pytest.skip("there is no static BusyBox; give one with --busybox")
    return Path(path).read_bytes()


@pytest.fixture
def tools(busybox: bytes) -> bytes:
    links = (Member(f"opt/tools/{name}", link="busybox") for name in ("sh", "id", "rm", "stat", "touch"))
    return tar_of(Member("opt/tools/busybox", busybox, 0o755), *links, _ACCOUNTS)


def test_an_images_settings_hold_and_its_entrypoint_runs_beside_commands(
    target: Target, build: Build, tools: bytes
) -> None:
    settings = {"Env": ["PATH=/opt/tools", "A=b=c"], "WorkingDir": "/srv/app", "Entrypoint": ["touch", "/ran"]}
    with target.create(image=(name := build(tools, **settings)), env={"D": "e"}) as box:
        assert box.exec("echo $PWD $A $D $PATH; id -u").stdout == "/srv/app b=c e /opt/tools\n0\n"
        box.files.write("relative", "x")
        assert box.files.read("/srv/app/relative") == b"x"
        assert box.main and box.main.wait().ok
        assert "ran" in [entry.name for entry in box.files.list("/")]
        if target.can.terminals:
            assert box.shell("echo $PWD $A $PATH").wait().stdout == "/srv/app b=c /opt/tools\r\n"
        assert box.latest.image_digest == next(i.digest for i in target.client.images.list() if i.name == name)


@pytest.mark.parametrize("there", [False, True])
def test_a_user_with_no_workdir_owns_the_workspace_and_all_that_is_written(
    target: Target, build: Build, tools: bytes, there: bool
) -> None:
    layers = [tools, tar_of(Member("workspace/"))] if there else [tools]
    with target.create(image=build(*layers, User="app", Env=["PATH=/opt/tools"])) as box:
        box.files.write("/tmp/p/q/f", "x")
        script = "id -un; echo $HOME; touch mine; stat -c %U /workspace /tmp/p /tmp/p/q /tmp/p/q/f; rm -r /tmp/p"
        assert box.exec(script, check=True).stdout.split() == ["app", "/home/app", "app", "app", "app", "app"]


def test_a_stopped_sandbox_keeps_its_image_when_the_name_passes_to_another(target: Target, build: Build) -> None:
    target.need(target.can.stop, "stop")
    with target.create(image=(name := build(tar_of(Member("kept", b"old"), Member("removed"))))) as box:
        box.files.remove("/removed")
        box.stop()
        target.client.images.import_(image_of([tar_of(Member("kept", b"new"))], target.can.arch), name)
        target.kill_server()
        box.resume()
        assert (box.files.read("/kept"), "removed" in [entry.name for entry in box.files.list("/")]) == (b"old", False)


def test_a_single_static_binary_runs_and_the_missing_shell_is_named(
    target: Target, build: Build, busybox: bytes
) -> None:
    with target.create(image=build(tar_of(Member("busybox", busybox, 0o755)))) as box:
        box.files.write("a/f", "text")
        assert box.exec(["/busybox", "cat", "a/f"]).stdout == "text"
        result = box.exec("echo hi")
        assert (result.exit_code, "has no shell" in result.stderr) == (127, True)


def test_layers_stack_with_their_whiteouts_links_and_owners(target: Target, build: Build) -> None:
    lower = tar_of(
        *(Member(name, b"old") for name in ("gone", "tree/deep/gone", "emptied/gone", "changed", "becomes-folder")),
        Member("private/", mode=0o750, owner=1234),
    )
    upper = tar_of(
        Member(".wh.gone"),
        Member(".wh.tree"),
        Member("emptied/"),
        Member("emptied/.wh..wh..opq"),
        Member("emptied/new"),
        Member("changed", b"new", 0o4755, owner=1234),
        Member("twin", hard_link="changed", mode=0o4755, owner=1234),
        Member("link", link="changed"),
        Member("becomes-folder/"),
    )
    with target.create(image=build(lower, upper)) as box:
        top = {entry.name: entry for entry in box.files.list("/")}
        assert not {"gone", "tree"} & top.keys()
        assert [entry.name for entry in box.files.list("/emptied")] == ["new"]
        assert [box.files.read(path) for path in ("/changed", "/twin", "/link")] == [b"new"] * 3
        assert (top["link"].target, top["becomes-folder"].is_dir) == ("changed", True)
        assert (top["changed"].mode, top["private"].mode) == (0o4755, 0o750)
        assert (top["changed"].uid, top["private"].gid) == ((1234, 1234) if target.can.users else (0, 0))
        box.files.write("/changed", "mine")
        with target.create(image=box.latest.image) as other:
            assert other.files.read("/changed") == b"new"


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (lambda build: "127.0.0.1:1/missing", "cannot be reached"),
        (lambda build: build(tar_of(_ACCOUNTS), arch="s390x"), "s390x"),
        (lambda build: build(tar_of(_ACCOUNTS), User="nobody-else"), "nobody-else"),
        (lambda build: build(tar_of(_ACCOUNTS), WorkingDir="/etc/passwd/x"), "/etc/passwd"),
    ],
    ids=["missing", "architecture", "user", "workdir"],
)
def test_an_image_that_cannot_run_is_an_image_failure_with_the_cause(
    target: Target, build: Build, image: Callable[[Build], str], words: str
) -> None:
    with pytest.raises(SandyardError, match=words) as raised:
        target.create(image=image(build))
    info = target.client.connect(str(raised.value.sandbox_id)).latest
    assert info.failure and isinstance(info.failure.native, dict) and info.failure.native["cause"]
    assert (raised.value.subtype, info.state.value, info.cleanup.value) == ("image_failure", "failed", "confirmed")


def test_file_capabilities_count_unless_no_new_privileges_is_asked_for(
    target: Target, build: Build, tools: bytes, busybox: bytes
) -> None:
    target.need(target.can.no_new_privileges, "that it can keep programs from gaining privileges")
    target.need(target.can.users, "other users")
    target.need(target.can.isolation != Isolation.USER_KERNEL, "Linux's own kernel")
    reader = tarfile.TarInfo("opt/cat")
    reader.size, reader.mode = len(busybox), 0o755
    reader.pax_headers = {"SCHILY.xattr.security.capability": _MAY_READ_ALL}
    layer = reader.tobuf() + busybox + bytes(-len(busybox) % tarfile.BLOCKSIZE) + tar_of(Member("closed", b"x", 0o600))
    name = build(tools, layer, User="app")
    for is_off, expected in ((False, "x"), (True, "")):
        with target.create(image=name, no_new_privileges=is_off) as box:
            assert box.exec(["/opt/cat", "/closed"]).stdout == expected
