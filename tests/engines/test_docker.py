"""What the conformance suite cannot know of the `docker` driver: finding the engine, its images, its failures."""

import asyncio
import os
import socket
import sqlite3
import subprocess
from contextlib import closing, contextmanager

import pytest

from sandyard import Client, SandyardError
from sandyard.backends.contract import Installation
from sandyard.backends.docker.driver import DockerDriver
from sandyard.model.request import SandboxRequest
from sandyard.testing.images import image_of
from sandyard.testing.target import eventually
from support.engines import run, running_engine
from support.harness import free_port, listens
from support.images import ARCH, docker_save, files_in, image_failure, layer
from support.registry import certificate

pytestmark = pytest.mark.engines


def assert_works(own, **request):
    with own.client.create(**request) as box:
        box.files.write("f", data := os.urandom(2_000_000))
        own.kill_server()
        assert box.exec(["cat", "f"]).stdout_bytes == data
    assert box.latest.cleanup == "confirmed"
    return box.latest


@contextmanager
def service(port, *command):
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: listens(port))
            yield
        finally:
            process.terminate()


def test_with_no_config_it_follows_docker_host_and_finds_an_image_that_only_the_engine_has(own, docker, monkeypatch):
    assert [backend.name for backend in own.client.backends()] == ["local"]
    monkeypatch.setenv("DOCKER_HOST", docker.host)
    with Client(home=own.home) as client:
        assert [backend.name for backend in client.backends()] == ["local", "docker"]
        assert client.dry_run().backend == "local"
        docker.docker("tag", "localhost/base:1", name := "127.0.0.1:1/built-here:1")
        try:
            with client.create(image=name) as box:
                assert (box.latest.backend, box.exec("echo ok").stdout) == ("docker", "ok\n")
        finally:
            docker.docker("rmi", name)


def test_it_uses_the_active_context_or_says_what_it_tried(own, docker, scratch):
    own.configure(docker.table(host=None))
    env = {"DOCKER_HOST": "", "DOCKER_CONFIG": str(scratch / "docker")}
    for name, host in (("gone", f"unix://{scratch}/gone.sock"), ("lab", docker.host)):
        run("docker", "context", "create", name, "--docker", f"host={host}", env=os.environ | env)
    run("docker", "context", "use", "lab", env=os.environ | env)
    box = own.cli("create", env=env).stdout.strip()
    _, refused = own.json("create", env=env | {"DOCKER_CONTEXT": "gone"})
    assert f"{scratch}/gone.sock, found by the Docker context 'gone'" in refused["error"]["message"]
    own.kill_server()
    assert own.cli("exec", box, "--", "echo", "still there").stdout == "still there\n"


def test_an_engine_behind_tls(own, docker, scratch):
    (server_key, server), (key, cert), port = certificate(scratch), certificate(scratch, "client"), free_port()
    (folder := scratch / "tls").mkdir()
    listen = f"OPENSSL-LISTEN:{port},bind=127.0.0.1,fork,cert={server},key={server_key},cafile={cert}"
    own.configure(docker.table(host=f"tcp://127.0.0.1:{port}", tls_folder=str(folder)))
    with service(port, "socat", listen, f"UNIX-CONNECT:{docker.socket}"):
        assert "certificate" in own.client.backends()[0].capabilities.problem.detail
        for name, path in (("ca", server), ("cert", cert), ("key", key)):
            (folder / f"{name}.pem").write_bytes(path.read_bytes())
        assert own.client.backends(refresh=True)[0].capabilities.health == "ok"
        assert_works(own)


def test_an_engine_behind_ssh(own, docker, scratch, monkeypatch):
    (folder := scratch / ".ssh").mkdir()
    for key in (folder / "id_ed25519", scratch / "host"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    port = free_port()
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(scratch / 'host.pub').read_text()}")
    (scratch / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {scratch}/host\nAuthorizedKeysFile {folder}/id_ed25519.pub\n"
        f"StrictModes no\nPidFile none\nUsePAM yes\nSetEnv DOCKER_HOST={docker.host}\n"
    )
    os.makedirs("/run/sshd", exist_ok=True)
    monkeypatch.setenv("HOME", str(scratch))
    own.configure(docker.table(host=f"ssh://root@127.0.0.1:{port}"))
    with service(port, "/usr/sbin/sshd", "-D", "-e", "-f", scratch / "sshd_config"):
        assert_works(own)


def test_a_container_has_no_mount_or_port_and_no_variable_of_ours_reaches_a_command(own, docker):
    own.configure(docker.table())
    with own.client.create() as box:
        inspected = docker.get(f"/containers/sandyard-{box.id}/json")
        assert (inspected["Mounts"], inspected["NetworkSettings"]["Ports"]) == ([], {})
        assert "SANDYARD" not in box.exec("env; cat /proc/*/environ").stdout
        assert not box.exec("rm /.sandyard/guest").ok


def test_isolation_comes_from_what_a_runtime_is_and_not_from_its_name(own, docker):
    own.configure("".join(docker.table(name, runtime=name) for name in ("not-runsc", "runsc", "kata")))
    found = {backend.name: backend.capabilities for backend in own.client.backends()}
    assert [found[name].isolation for name in ("not-runsc", "runsc")] == ["container", "user-kernel"]
    assert "has no runtime 'kata'" in found["kata"].problem.detail
    assert own.client.dry_run(isolation="user-kernel").backend == "runsc"


def test_gpus_that_the_engine_turns_out_not_to_have_are_a_lack_of_capacity(own, docker):
    own.configure(docker.table(gpus=1))
    with pytest.raises(SandyardError, match="could not select device driver") as raised:
        own.client.create(gpus=1)
    assert (raised.value.subtype, docker.containers()) == ("capacity_unavailable", [])


def test_an_archive_from_docker_save_runs_on_local_and_an_imported_image_leaves_the_engine_with_it(
    own, docker, scratch
):
    own.configure(f'[backends.local]\ndriver = "local"\n{docker.table()}')
    before = docker.images()
    docker.docker("save", "-o", scratch / "saved.tar", "localhost/base:1")
    name = own.client.images.import_(scratch / "saved.tar").name
    with own.client.create(image=name) as box:
        assert (name, box.latest.backend, box.exec("echo ok").stdout) == ("localhost/base:1", "local", "ok\n")
    own.client.images.import_(image_of([layer("ours")], ARCH), "ours")
    assert "ours" in files_in(own.client, "ours", backend="docker")
    assert len(docker.images()) == len(before) + 1
    own.client.images.delete("ours")
    assert docker.images() == before


def test_an_engines_image_for_another_architecture_is_an_image_failure(own, docker, scratch):
    own.configure(docker.table())
    (scratch / "saved.tar").write_bytes(docker_save("localhost/foreign:1", arch="s390x"))
    docker.docker("load", "-i", scratch / "saved.tar")
    try:
        assert "s390x" in image_failure(own.client.create, image="localhost/foreign:1").message
    finally:
        docker.docker("rmi", "localhost/foreign:1")


@pytest.mark.parametrize(("command", "state"), [(["rm", "-f"], "failed"), (["kill"], "stopped")])
def test_a_container_that_is_ended_behind_our_back_frees_its_place(own, docker, command, state):
    own.configure(docker.table(max_sandboxes=1))
    box = own.client.create()
    process = box.spawn("sleep 600")
    docker.docker(*command, f"sandyard-{box.id}")
    eventually(lambda: box.info().cleanup == "confirmed" or box.latest.state == "stopped")
    assert box.latest.state == state
    assert (box.latest.failure.category, process.info().status) == ("infrastructure_error", "lost")
    assert command != ["kill"] or box.latest.failure.native["ExitCode"] == 137
    own.client.create().delete()
    assert (box.delete().cleanup, docker.containers()) == ("confirmed", [])


def test_an_engine_that_goes_away_is_passed_over_and_its_cleanup_is_unknown_until_it_is_back(own, scratch):
    with running_engine("docker", scratch) as engine:
        own.configure(f'{engine.table(priority=1)}[backends.local]\ndriver = "local"')
        box = own.client.create()
        engine.down()
        assert (box.latest.backend, own.client.create().latest.backend) == ("docker", "local")
        assert box.delete().cleanup == "unknown"
        engine.up()
        assert (box.delete().cleanup, engine.containers()) == ("confirmed", [])


def test_what_is_no_engine_is_down(own, docker):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    own.configure(docker.table("closed", host=f"tcp://127.0.0.1:{port}") + docker.table("odd", host="npipe:////./pipe"))
    assert [backend.capabilities.health for backend in own.client.backends()] == ["down", "down"]


def test_an_engine_that_is_down_may_yet_have_the_isolation(own, docker):
    own.configure(docker.table(host="unix:///nonexistent", runtime="secure"))
    assert own.client.dry_run(isolation="user-kernel", queue_timeout=1).verdicts[0].outcome == "down"


def test_the_server_ends_a_container_whose_guest_cannot(own, docker):
    own.configure(docker.table())
    box = own.client.create(ttl=3)
    docker.docker("pause", f"sandyard-{box.id}")
    eventually(lambda: not docker.containers())
    assert box.info().state == "expired"


def test_stopped_files_outlast_the_engine_and_a_stop_that_it_missed_is_made_up(own, scratch):
    with running_engine("docker", scratch) as engine:
        own.configure(engine.table())
        stopped, running = own.client.create(), own.client.create()
        for box in (stopped, running):
            box.files.write("f", box.id)
        stopped.stop()
        engine.down()
        with pytest.raises(SandyardError) as raised:
            running.stop(request_id="missed")
        assert (raised.value.code, own.client.receipt("missed").status) == ("OUTCOME_UNKNOWN", "pending")
        engine.up()
        assert running.stop(request_id="missed").state == "stopped"
        own.client.backends(refresh=True)
        for box in (stopped, running):
            box.resume()
            assert (box.files.read_text("f"), box.delete().cleanup) == (box.id, "confirmed")


def test_an_image_that_was_loaded_into_the_engine_stays_its_tenants(own, docker):
    own.configure(docker.table())
    own.client.images.import_(image_of([layer("private")], ARCH), "private:1")
    listed = docker.get("/images/json")
    [(tag, identity)] = [(tag, each["Id"]) for each in listed for tag in each["RepoTags"] or [] if mark_of(own) in tag]
    driver = DockerDriver(Installation("", own.home, own.home), DockerDriver.Options(host=docker.host))

    async def held(*names):  # asked of the driver, since a create would go on to a registry
        try:
            return [await driver.images.holds_image(name) for name in names]
        finally:
            await driver.close()

    assert asyncio.run(held(tag, identity, identity[7:19], "localhost/base:1")) == [False, False, False, True]


async def test_a_create_that_is_made_again_replaces_the_container_that_has_its_name(docker, scratch):
    driver = DockerDriver(Installation("again", scratch, scratch), DockerDriver.Options(host=docker.host))
    try:
        boots = set()
        for _ in range(2):
            instance = await driver.create("sbx_again", SandboxRequest(), "localhost/base:1")
            boots.add((await driver.connect("sbx_again", instance)).boot_id)
        assert (len(boots), await driver.owned()) == (2, ["sbx_again"])
    finally:
        await driver.delete("sbx_again")
        await driver.close()


def mark_of(own):
    with closing(sqlite3.connect(own.home / "store/sandyard.db")) as db:
        return db.execute("SELECT value FROM settings WHERE key = 'mark'").fetchone()[0]


def test_a_fork_has_the_owner_and_mode_of_the_top_folder(own, docker):
    own.configure(docker.table())
    with own.client.create() as box:
        box.exec("chown 7:8 / && chmod 2775 /", check=True)
        with box.fork() as fork:
            assert fork.exec("stat -c '%u:%g %a' /").stdout == "7:8 2775\n"


def test_the_limit_on_open_files_is_that_of_local_whatever_the_engine_gives(own, docker):
    own.configure(f'[backends.local]\ndriver = "local"\n{docker.table()}')
    with own.client.create(backend="local") as local, own.client.create(backend="docker") as box:
        assert box.exec("ulimit -Sn; ulimit -Hn").stdout == local.exec("ulimit -Sn; ulimit -Hn").stdout
