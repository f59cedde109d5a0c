"""Attaching containers that Sandyard did not make, on Docker and Podman."""

import asyncio
import json
import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from sandyard.backends.contract import Alive, Installation
from sandyard.backends.docker.driver import DockerDriver
from sandyard.backends.foreign.exposure import leads_to_host
from sandyard.model.request import SandboxRequest
from sandyard.testing.images import Member, tar_of
from sandyard.testing.target import eventually
from support.engines import BUSYBOX, busybox_root
from support.harness import refusal

pytestmark = pytest.mark.engines
long = pytest.mark.long

USERS, BARE = "localhost/attach-users:1", "localhost/attach-bare:1"
NOBODY_WRITES = "--read-only", "--user", "ada"


class Containers:
    """Runs containers as their owner would. The first process of each is a `sleep`, which reaps nothing."""

    def __init__(self, engine):
        self.engine = engine
        self._made = []

    def run(self, *options, image=USERS):
        program = "/busybox" if image == BARE else "/bin/busybox"
        network = [] if "--network" in options else ["--network", "none"]
        self._made.append(self.engine.docker("run", "-d", *network, *options, image, program, "sleep", "600").strip())
        return self._made[-1]

    def seen(self, container, *command):
        return self.engine.docker("exec", "--user", "0", container, "/busybox", *command)

    def processes(self, container):
        listed = self.seen(container, "ps", "-o", "args").splitlines()[1:]
        return [line.rpartition("busybox ")[2] for line in listed if "ps -o" not in line]

    def our_files(self, container):
        return self.seen(container, "find", "/", "-path", "/proc", "-prune", "-o", "-name", ".sandyard*", "-print")

    def assert_as_it_was(self, container):
        eventually(lambda: self.processes(container) == ["sleep 600"])
        assert self.our_files(container) == ""

    def remove_all(self):
        for verb in (["kill"], ["rm", "--force", "--volumes"]):
            subprocess.run(["docker", "-H", self.engine.host, *verb, *self._made], capture_output=True)
        self._made.clear()


@contextmanager
def with_images(engine, folder):
    busybox = Member("busybox", BUSYBOX.read_bytes(), 0o755)
    for name, root in ((USERS, busybox_root(users=True)), (BARE, tar_of(busybox))):
        (folder / "root.tar").write_bytes(root)
        if name == USERS:
            (folder / "busybox").symlink_to("bin/busybox")
            for each, mode in (("tmp", 0o1777), ("data", 0o777)):
                (folder / each).mkdir()
                (folder / each).chmod(mode)
            subprocess.run(["tar", "-rf", "root.tar", "busybox", "tmp", "data"], cwd=folder, check=True)
        engine.docker("import", folder / "root.tar", name)
    try:
        yield Containers(engine)
    finally:
        engine.docker("rmi", "--force", USERS, BARE)


@pytest.fixture(scope="module")
def _containers(docker, module_scratch):
    with with_images(docker, module_scratch) as made:
        yield made


@pytest.fixture
def containers(_containers):
    yield _containers
    _containers.remove_all()


@pytest.fixture(scope="module")
def site(docker, module_scratch, new_home):
    with new_home(module_scratch / "home") as own:
        own.configure(docker.table())
        yield own


def detach(box):
    """Deletes the sandbox while a command that has left its session runs."""
    box.exec(["/busybox", "setsid", "/busybox", "sleep", "700"])
    eventually(lambda: "sleep 700" in box.exec(["/busybox", "ps"]).stdout)
    assert box.delete().cleanup == "confirmed"


def ended(box):
    eventually(lambda: box.info().cleanup == "confirmed")
    return box.latest


def test_a_container_is_used_as_its_own_user_would_and_is_left_as_it_was(site, containers):
    limits = "--cpus", "0.5", "--memory", "64m", "--pids-limit", "50"
    as_ada = "--user", "ada", "--group-add", "77", "--workdir", "/data", "-e", "B=its", "-e", "A=its"
    container = containers.run("--name", "web", *as_ada, *limits)
    box = site.client.attach("docker", "web", env={"A": "ours"})
    info = box.latest
    assert (info.attached.native_id, info.isolation, info.network) == (container, "container", "none")
    assert (info.limits.cpus, info.limits.memory, info.limits.max_processes) == (0.5, 64 << 20, 50)
    assert box.exec("echo $(id -un) $(id -G) $PWD $A $B").stdout == "ada 100 77 /data ours its\n"
    assert refusal(box.exec, "id", user="root").subtype == "user_unavailable"
    assert [refusal(call).subtype for call in (box.stop, box.pause, box.snapshot)] == ["no_capability"] * 3
    assert f"attached already, as {box.id}" in refusal(site.client.attach, "docker", container[:12]).message

    box.files.write("made", data := os.urandom(300_000))
    box.exec("setsid sleep 700 >/dev/null 2>&1 &")
    assert box.extend("1h").usable
    assert box.exec(["cat", "made"]).stdout_bytes == data
    assert "sleep 700" in containers.processes(container)
    assert box.delete().cleanup == "confirmed"
    containers.assert_as_it_was(container)
    assert containers.seen(container, "ls", "/data") == "made\n"


def test_what_cannot_be_attached_is_refused_with_the_reason(site, containers):
    container = containers.run()
    containers.engine.docker("pause", container)
    theirs = containers.run("--label", "sandyard.installation=another")
    for native_id, subtype, words in [
        (container, "not_attachable", "it is paused"),
        (theirs, "not_attachable", "Sandyard made it"),
        (container[:4], "resource_not_found", "nothing named"),
        ("json", "resource_not_found", "nothing named"),
        (f"../containers/{container}", "not_attachable", "name or ID"),
        (f"{container}/json?", "not_attachable", "name or ID"),
    ]:
        error = refusal(site.client.attach, "docker", native_id)
        assert (error.subtype, error.effect, words in error.message) == (subtype, "none", True), error.message


def test_a_container_with_no_shell_and_no_rm_is_cleared_by_the_guest(site, containers):
    container = containers.run("--user", "1234:1234", "--cap-drop", "ALL", image=BARE)
    box = site.client.attach("docker", container)
    assert box.exec(["/busybox", "id"]).stdout.split()[:2] == ["uid=1234", "gid=1234"]
    detach(box)
    containers.assert_as_it_was(container)


@pytest.mark.parametrize(
    ("source", "writable", "leads"),
    [
        *(
            (path, False, True)
            for path in ("/", "/var/run", "/var/run/docker.sock", "//proc/1", "/x/../var", "/dev/sda")
        ),
        *((path, True, False) for path in ("/home/ada/project", "/var/lib/postgresql", "/dev/nvidia0", "/devel")),
        ("/etc/localtime", False, False),
        ("/etc/cron.d", True, True),
    ],
)
def test_which_paths_of_the_host_lead_onto_it(source, writable, leads):
    assert leads_to_host(source, writable=writable) == leads


@long
@pytest.mark.parametrize(
    ("image", "options", "place"),
    [
        (USERS, ["--read-only", "--tmpfs", "/tmp"], "/dev"),
        (USERS, [*NOBODY_WRITES, "--tmpfs", "/tmp", "--tmpfs", "/my files:exec,mode=1777"], "/my files"),
        (USERS, [*NOBODY_WRITES, "--volume", "/data"], "/data"),
        (USERS, ["--cap-drop", "ALL", "--group-add", "77"], "/tmp"),
        (BARE, [], "/"),
        (BARE, ["--read-only", "--volume", "/data"], "/data"),
    ],
)
def test_the_guest_goes_where_it_can_run(site, containers, image, options, place):
    container = containers.run(*options, image=image)
    box = site.client.attach("docker", container)
    assert os.path.dirname(box.report().handle["folder"]) == place
    assert box.exec(["/busybox", "id"]).stdout == containers.engine.docker("exec", container, "/busybox", "id")
    assert len(box.exec(["/busybox", "seq", "100000"]).stdout.split()) == 100000
    site.kill_server()
    detach(box)
    containers.assert_as_it_was(container)


@long
@pytest.mark.parametrize("image", [USERS, BARE])
def test_with_no_place_for_the_guest_it_says_so_and_deletes_nothing(site, containers, image):
    container = containers.run("--read-only", "--user", "1000", "--tmpfs", "/tmp", image=image)
    error = refusal(site.client.attach, "docker", container, on_end="delete")
    assert "give it a volume at /tmp" in error.message
    assert ended(site.client.connect(error.sandbox_id)).state == "failed"
    containers.assert_as_it_was(container)


@long
def test_its_isolation_and_network_are_those_that_it_really_has(site, containers):
    on_host = containers.run("--network", "host")  # the engine's own, which leads nowhere
    for options, isolation, network in [
        (["--network", "bridge"], "container", "open"),
        (["--runtime", "not-runsc"], "container", "none"),
        (["--runtime", "runsc"], "user-kernel", "none"),
        (["--pid", "host"], "none", "open"),
        (["--cap-add", "SYS_ADMIN"], "none", "open"),
        (["--volume", f"{containers.engine.socket}:/engine:ro"], "none", "open"),
        (["--network", f"container:{on_host}"], "none", "open"),
    ]:
        with site.client.attach("docker", containers.run(*options)) as box:
            assert (box.latest.isolation, box.latest.network) == (isolation, network), options
            assert box.report().boundary.startswith("none") == (isolation == "none")
        assert box.latest.cleanup == "confirmed"
    assert containers.processes(on_host) == ["sleep 600"]


@long
def test_a_detached_command_ends_under_a_gvisor_that_has_no_subreapers(site, containers):
    container = containers.run("--runtime", "runsc")
    detach(site.client.attach("docker", container))
    alive = [line for line in containers.seen(container, "ps", "-o", "stat,args").splitlines() if line[0] != "Z"]
    assert [line.split()[-1] for line in alive[1:]] == ["600", "stat,args"]
    assert containers.our_files(container) == ""


@long
def test_two_containers_that_share_a_network_have_a_guest_each(site, containers):
    first = containers.run("-e", "WHO=first")
    second = containers.run("-e", "WHO=second", "--network", f"container:{first}", "--pid", f"container:{first}")
    one, other = (site.client.attach("docker", each) for each in (first, second))
    site.kill_server()
    assert [box.exec("echo $WHO").stdout for box in (one, other)] == ["first\n", "second\n"]
    assert one.exec("echo $USER $WHO", user="ada").stdout == "ada first\n"
    other.exec("setsid sleep 800 >/dev/null 2>&1 &")
    detach(one)
    assert other.exec("ps | grep -o 'sleep [78]00'").stdout == "sleep 800\n"
    detach(other)


@long
def test_with_no_server_its_commands_and_files_go_at_its_ttl(site, containers):
    container = containers.run("--user", "ada")
    box = site.client.attach("docker", container, ttl=3)
    box.exec("setsid sleep 700 >/dev/null 2>&1 &")
    site.kill_server()
    containers.assert_as_it_was(container)
    assert ended(box).state == "expired"


@long
@pytest.mark.parametrize(("how", "state"), [("stop", "failed"), ("restart", "failed"), (None, "expired")])
def test_with_no_server_one_that_stopped_before_its_ttl_is_not_deleted(site, containers, how, state):
    container = containers.run("--name", "mine")
    containers.engine.docker("restart", "--time", "0", container)  # an earlier end is no break
    box = site.client.attach("docker", container, ttl=4, on_end="delete")
    site.kill_server()
    if how:
        containers.engine.docker(how, "--time", "0", container)
    eventually(lambda: time.time() > box.latest.expires_at.timestamp() + 0.5)
    assert (ended(box).state, "mine" in containers.engine.containers()) == (state, state == "failed")


@long
@pytest.mark.parametrize(
    ("how", "words"),
    [
        (["restart", "--time", "0", "lost"], "its container"),
        (["exec", "lost", "sh", "-c", "kill -9 $(ps | awk '/guest --[a]ttach/ && ++n == 2 {print $1}')"], "was killed"),
    ],
)
def test_a_guest_that_is_lost_fails_the_sandbox_and_leaves_nothing(site, containers, how, words):
    container = containers.run("--name", "lost")
    box = site.client.attach("docker", container)
    box.exec("setsid sleep 700 >/dev/null 2>&1 &")
    containers.engine.docker(*how)
    assert (ended(box).state, words in box.latest.failure.message) == ("failed", True), box.latest.failure
    containers.assert_as_it_was(container)


@long
def test_its_commands_end_even_if_the_guests_folder_was_removed(site, containers):
    container = containers.run()
    box = site.client.attach("docker", container)
    assert box.exec("rm -r /tmp/.sandyard-*").ok
    detach(box)
    containers.assert_as_it_was(container)


@long
def test_only_the_container_that_was_attached_is_deleted_and_its_volume_stays(site, containers):
    engine, first = containers.engine, containers.run("--name", "db")
    box = site.client.attach("docker", "db", on_end="delete")
    site.kill_server()
    engine.docker("rm", "--force", first)
    second = containers.run("--name", "db", "--volume", "/data")
    assert ended(box).state == "failed"
    containers.assert_as_it_was(second)

    [mount] = json.loads(engine.docker("inspect", second))[0]["Mounts"]
    assert site.client.attach("docker", "db", on_end="delete").delete().cleanup == "confirmed"
    assert "db" not in engine.containers()
    engine.docker("volume", "rm", mount["Name"])


@long
@pytest.mark.parametrize("image", [USERS, BARE])
def test_an_attach_that_is_made_again_after_a_crash_replaces_its_guest(containers, scratch, image):
    container = containers.run("--user", "1000", image=image)

    async def attach_twice():
        options = DockerDriver.Options(host=containers.engine.host)
        driver = DockerDriver(Installation("test", scratch, scratch), options)
        try:
            resource = await driver.attaching.look_up(container)
            for _ in range(2):
                await driver.attaching.adopt("sbx-1", resource, SandboxRequest(ttl=60))
            assert await driver.attaching.find("sbx-1", resource) == Alive()
            assert sum("--attach" in line for line in containers.processes(container)) == 2  # the guest and its parent
            for _ in range(2):
                await driver.attaching.release("sbx-1", resource)
        finally:
            await driver.close()

    asyncio.run(attach_twice())
    containers.assert_as_it_was(container)


@long
def test_on_podman(own, podman, scratch):
    own.configure(podman.table())
    with with_images(podman, scratch) as containers:
        for image, options in ((USERS, ["--user", "ada"]), (BARE, ["--user", "1234"]), (USERS, ["--read-only"])):
            container = containers.run(*options, "--memory", "64m", image=image)
            box = own.client.attach("docker", container[:12])
            info = box.latest
            assert (info.attached.native_id, info.isolation, info.network) == (container, "container", "none")
            assert info.limits.memory == 64 << 20
            own.kill_server()
            assert box.exec(["/busybox", "id"]).stdout == podman.docker("exec", container, "/busybox", "id")
            detach(box)
            containers.assert_as_it_was(container)
        with own.client.attach("docker", containers.run("--pid", "host")) as box:
            assert box.latest.isolation == "none"
        assert own.client.attach("docker", container, on_end="delete").delete().cleanup == "confirmed"
        assert container not in podman.docker("ps", "--all", "--quiet", "--no-trunc")
        containers.remove_all()
