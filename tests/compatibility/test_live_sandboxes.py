"""A sandbox that release 0.1.0 started, with its own server, launcher and guest, goes on working after an upgrade."""

import asyncio
import functools
import subprocess
import sys
import threading
from datetime import timedelta
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sandyard import ErrorCode, SandyardError
from sandyard.binaries import host_arch
from sandyard.guest.client import GuestPlane
from sandyard.home import socket_address
from sandyard.testing.target import eventually
from support.folders import contents
from support.harness import REPO, cgroups_of, is_gone

COMMIT = "e9c2739b18315268bac9cbe809b23675ca2ee107"

START = """
import sandyard
assert sandyard.__version__ == "0.1.0"
with sandyard.Client() as client:
    box = client.create(name="old", ttl="10m", allow=["files.internal:{port}"])
    box.files.write("before", "written by the release")
    process = box.spawn("echo early; until [ -e go ]; do sleep 0.05; done; echo late; exit 3")
    print(process.id)
    client.stop_server()
"""


@pytest.fixture(scope="module")
def release(module_scratch):
    """Unpack the release from the repository's history, compile its programs, and return its `src` folder."""
    if not (REPO / ".git").exists():
        pytest.skip("the release is built from the repository's history")
    archive = subprocess.check_output(["git", "archive", COMMIT, "src", "native"], cwd=REPO)
    subprocess.run(["tar", "-x", "-C", module_scratch], input=archive, check=True)
    programs = module_scratch / "src/sandyard/_native" / host_arch()
    programs.mkdir(parents=True)
    for name in ("guest", "launcher"):
        sources = [*module_scratch.glob(f"native/{name}/*.c"), *module_scratch.glob("native/common/*.c")]
        flags = "-std=c11", "-D_GNU_SOURCE", "-O2", "-static", "-s"
        subprocess.run(["cc", *flags, *sources, "-o", programs / f"sandyard-{name}"], check=True)
    return module_scratch / "src"


@pytest.fixture
def site(scratch):
    """Serve one page on the loopback, and return the port."""
    (folder := scratch / "site").mkdir()
    (folder / "index.html").write_text("hello\n")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.server_port
        server.shutdown()


async def assert_later_features_are_refused(socket_path):
    with socket_address(socket_path) as address:
        plane = await GuestPlane.open(*await asyncio.open_unix_connection(address))
    for call in (
        lambda: plane.give("/workspace", "0"),
        lambda: plane.set_times("/workspace", [("/workspace/before", 1)]),
        lambda: plane.set_access("/workspace", 0o755, 0, 0),
    ):
        with pytest.raises(SandyardError, match="create a new sandbox") as caught:
            await call()
        assert (caught.value.code, caught.value.subtype) == (ErrorCode.UNSUPPORTED, "guest_too_old")
    assert [record async for record in plane.attributes("/workspace")] == []
    plane.close()


def test_a_sandbox_that_the_release_started_is_served_by_this_server(release, own, site, scratch):
    own.configure('[network]\nhosts = { "files.internal" = "127.0.0.1" }\n')
    command = [sys.executable, "-c", START.format(port=site)]
    process_id = subprocess.check_output(command, env=own.env | {"PYTHONPATH": str(release)}, text=True).strip()

    box = own.client.connect("old")
    launcher = own.launcher_of(box)
    [guest] = launcher.children()
    assert launcher.exe().startswith(str(release))
    assert own.client.server_status().version != "0.1.0"

    box.files.write("go", "")
    result = box.process(process_id).wait()
    assert (result.exit_code, result.stdout) == (3, "early\nlate\n")
    result = box.exec("cat before -; echo warning >&2", stdin=b", and read now")
    assert (result.stdout, result.stderr) == ("written by the release, and read now", "warning\n")
    assert box.exec("seq 100000").stdout.split() == [str(number) for number in range(1, 100001)]
    assert box.exec(["sleep", "60"], timeout=0.1).status == "timed_out"
    process = box.spawn("cat")
    process.write(b"echoed")
    process.close_stdin()
    assert process.wait().stdout == "echoed"
    assert box.exec("wc -c", stdin=bytes(5 << 20)).stdout == f"{5 << 20}\n"

    (source := scratch / "up/inner").mkdir(parents=True)
    (source / "large").write_bytes(bytes(range(256)) * 10_000)
    box.files.upload(source.parent, "tree")
    box.files.move("tree", "moved")
    box.files.download("moved", scratch / "down")
    assert contents(scratch / "down") == contents(source.parent)

    fetch = f"exec 3<>/dev/tcp/files.internal/{site} && printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3 && tail -n 1 <&3"
    assert box.exec(fetch).stdout == "hello\n"
    box.network.set(mode="none")
    assert not box.exec(fetch).ok
    box.network.set(allow=[f"files.internal:{site}"])
    assert box.exec(fetch).stdout == "hello\n"

    deadline = box.info().expires_at
    box.extend("1h")
    assert box.info().expires_at > deadline + timedelta(minutes=45)

    box.spawn(["sleep", "600"])
    [sleeper] = [each for each in guest.children(recursive=True) if each.name() == "sleep"]
    box.pause()
    assert (box.info().state, sleeper.status()) == ("paused", "stopped")
    box.resume()
    eventually(lambda: sleeper.status() == "sleeping")

    asyncio.run(assert_later_features_are_refused(own.folder_of(box) / "guest.sock"))
    assert box.exec("echo still here").stdout == "still here\n"
    assert not is_gone(guest)

    box.delete()
    eventually(lambda: is_gone(launcher) and is_gone(guest) and is_gone(sleeper))
    assert (own.folder_of(box).exists(), cgroups_of(box.id)) == (False, [])
