"""Against a real registry."""

import base64
import gzip
import io
import json
import os
import pty
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandyard import Client, SandyardError
from sandyard.images.archives import zstd
from sandyard.testing.images import Layout, digest_of
from sandyard.testing.target import eventually
from support import registry as registries
from support.engines import run
from support.harness import SANDYARD, free_port
from support.images import ARCH, files_in, image_failure, layer, stored, unpacked_layers

pytestmark = pytest.mark.engines

LARGE = 1 << 20


def push(registry, name, *layers, arch=ARCH, **options):
    layout = Layout()
    return registry.push(name, layout, layout.image(layers, arch, **options))


@pytest.fixture
def large(registry, proxy):
    """Its name behind the proxy, and its one layer's digest."""
    push(registry, "large:1", data := layer("large", LARGE))
    return f"{proxy.address}/large:1", digest_of(data)


def ranges_of(proxy, digest):
    return [wanted for name, wanted in proxy.requests if name == digest]


def after_a_skippable_frame(data):
    return b"\x5e\x2a\x4d\x18\x04\0\0\0skip" + zstd.compress(data)


@pytest.mark.parametrize(
    "compression",
    [("", bytes), ("+gzip", gzip.compress), ("+zstd", zstd.compress), ("+zstd", after_a_skippable_frame)],
    ids=["tar", "gzip", "zstd", "skippable"],
)
def test_create_pulls_this_architecture_from_an_index_and_records_the_digest(own, registry, compression):
    layout = Layout()
    index = layout.index(*(layout.image([layer(arch)], arch, compression) for arch in ("s390x", ARCH, "riscv64")))
    name = registry.push("team/multi:1", layout, index)
    with own.client.create(image=name) as box:
        assert (box.latest.image_digest, box.files.read(f"/{ARCH}")) == (index["digest"], ARCH.encode())
    assert files_in(own.client, f"{name}@{index['digest']}") == [ARCH]
    assert [(info.name, info.source) for info in own.client.images.list()] == [(name, "pulled")]


def test_dockers_own_format_is_pulled_too(shared, registry):
    source, name = push(registry, "oci:1", layer("a")), f"{registry.address}/v2s2:1"
    insecure = "--src-tls-verify=false", "--dest-tls-verify=false"
    run("skopeo", "--insecure-policy", "copy", "--format=v2s2", *insecure, f"docker://{source}", f"docker://{name}")
    assert files_in(shared.client, name) == ["a"]


@pytest.mark.long
def test_podmans_chunked_zstd_is_pulled(shared, registry, scratch):
    data = layer("chunked")[:2048]  # with no padding, which old versions of skopeo drop and so spoil the digest
    source, name = push(registry, "plain:1", data), f"{registry.address}/chunked:1"
    folder = scratch / "chunked"
    copy = "skopeo", "--insecure-policy", "copy", "--src-tls-verify=false", "--dest-tls-verify=false"
    run(*copy, "--dest-compress-format=zstd:chunked", f"docker://{source}", f"oci:{folder}")
    run(*copy, "--preserve-digests", f"oci:{folder}", f"docker://{name}")
    assert any(b"\x50\x2a\x4d\x18" in blob.read_bytes() for blob in folder.glob("blobs/*/*"))
    assert files_in(shared.client, name) == ["chunked"]


def test_a_tag_that_has_moved_is_followed_by_pull_and_not_by_create(shared, registry):
    name = push(registry, "moving:1", layer("old"))
    assert files_in(shared.client, name) == ["old"]
    push(registry, "moving:1", layer("new"))
    assert files_in(shared.client, name) == ["old"]
    shared.client.images.pull(name)
    assert files_in(shared.client, name) == ["new"]


def test_an_image_is_pulled_once_however_many_ask(own, proxy, large):
    name, digest = large
    proxy.faults[digest] = ["stall"]
    boxes = [own.client.create(image=name, wait=False) for _ in range(6)]
    eventually(lambda: all((now := box.info().progress) and 0 < now.done < now.total for box in boxes))
    assert boxes.pop(0).delete().cleanup == "confirmed"
    with ThreadPoolExecutor() as pool:
        seen = []
        pulling = pool.submit(own.client.images.pull, name, on_progress=seen.append)
        eventually(lambda: seen)
        proxy.released.set()
        assert {box.wait_ready().image_digest for box in boxes} == {pulling.result().digest}
    assert (ranges_of(proxy, digest), ranges_of(proxy, "1")) == ([None], [None])


def test_a_pull_outlasts_errors_and_goes_on_where_it_was_cut(own, proxy, large):
    name, digest = large
    proxy.faults.update({"1": [503, 429], digest: ["cut", 502, "cut"]})
    assert files_in(own.client, name) == ["large"]
    starts = [int((wanted or "0").strip("bytes=-")) for wanted in ranges_of(proxy, digest)]
    assert starts[0] == 0 < LARGE // 2 <= starts[1] == starts[2] < starts[3]


@pytest.mark.parametrize("then", ["resumes", "whole", "damaged"])
def test_a_pull_that_the_servers_death_cut_short_resumes_or_starts_clean(own, proxy, large, then):
    name, digest = large
    proxy.faults[digest] = ["stall", then]
    box, partial = own.client.create(image=name, wait=False), own.home / "images/incoming" / digest[7:]
    eventually(lambda: partial.exists() and partial.stat().st_size >= LARGE // 2)
    own.kill_server()
    if then == "damaged":
        partial.write_bytes(bytes(1000))
    assert box.wait_ready().usable
    assert (box.files.stat("/large").size, partial.exists()) == (LARGE + 5, False)
    assert [bool(wanted) for wanted in ranges_of(proxy, digest)] == [False, True] + [False] * (then == "damaged")


def test_a_pull_counts_towards_a_stated_startup_timeout(own, proxy, large):
    name, digest = large
    proxy.faults[digest] = ["stall"]
    with pytest.raises(SandyardError, match="still being pulled") as raised:
        own.client.create(image=name, startup_timeout=1)
    assert (raised.value.subtype, unpacked_layers(own)) == ("startup_timeout", [])


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_pull_may_take_longer_than_the_default_startup_timeout(own, proxy, large):
    name, digest = large
    proxy.faults.update(
        {"1": [(429, b"", [("Retry-After", "60")])] * 3, digest: [(503, b"", [("Retry-After", "45")])] * 3}
    )
    assert files_in(own.client, name) == ["large"]


def test_a_missing_corrupt_or_foreign_image_fails_with_its_cause_and_leaves_nothing(own, registry):
    corrupt = push(registry, "corrupt:1", layer("fine"), data := layer("bad", 5000))
    registry.file_of(digest_of(data)).write_bytes(data[:2000] + b"?" * 10 + data[2010:])
    for name, cause, native in [
        (f"{registry.address}/missing:1", "not_found", "MANIFEST_UNKNOWN"),
        (corrupt, "corrupt", "got sha256:"),
        (push(registry, "junk:1", layer("fine"), b"junk" * 500), "corrupt", "tar archive"),
        (push(registry, "foreign:1", layer("a"), arch="s390x"), "wrong_architecture", ""),
        (f"127.0.0.1:{free_port()}/down:1", "unreachable", ""),
    ]:
        failure = image_failure(own.client.create, image=name).details["failure"]
        assert (failure["native"]["cause"], native in (failure["native"]["native"] or "")) == (cause, True), failure
        assert image_failure(own.client.images.pull, name).details["cause"] == cause
        assert (stored(own), own.client.images.list()) == ([], [])


def test_the_cache_drops_what_was_used_longest_ago_but_nothing_in_use(own, registry):
    own.configure('[images]\nmax_size = "7M"')  # each takes 2 MiB, with its unpacked layer
    names = [push(registry, f"cached:{number}", layer("f", LARGE)) for number in range(5)]
    own.client.create(image=names[0])
    for number in (1, 2, 1, 3):
        files_in(own.client, names[number])
    assert [info.name for info in own.client.images.list()] == [names[0], names[1], names[3]]
    for number in (1, 3):
        own.client.create(image=names[number])
    assert image_failure(own.client.images.pull, names[4]).details["cause"] == "no_room"
    assert len(unpacked_layers(own)) == 3


@pytest.mark.parametrize("kind", ["basic", "token"])
def test_a_private_image_is_pulled_with_dockers_login(own, registry, scratch, monkeypatch, kind):
    push(registry, "private/app:1", layer("a"))
    push(registry, "public/app:1", layer("a"))
    answer = json.dumps({"Username": registries.USER, "Secret": registries.PASSWORD})
    (scratch / "docker-credential-test").write_text(f"#!/bin/sh\ncat >/dev/null; printf %s '{answer}'")
    (scratch / "docker-credential-test").chmod(0o755)
    monkeypatch.setenv("PATH", f"{scratch}:{os.environ['PATH']}")
    monkeypatch.setenv("DOCKER_CONFIG", str(scratch))
    own.client = Client(home=own.home)
    with registries.guarded(registry.storage, kind, scratch) as guarded:
        name, host = f"{guarded.address}/private/app:1", guarded.address
        assert "no login is stored" in image_failure(own.client.images.pull, name).message
        logins = [{"auths": {f"https://{host}/v1/": {"auth": registries.BASIC}}}, {"credHelpers": {host: "test"}}]
        if kind == "token":
            assert own.client.images.pull(f"{host}/public/app:1").layers == 1
            logins.append({"credsStore": "missing", "auths": {host: {"identitytoken": registries.PASSWORD}}})
        for login in logins:
            (scratch / "config.json").write_text(json.dumps(login))
            assert own.client.images.pull(name).layers == 1
        (scratch / "config.json").write_text(
            json.dumps({"auths": {host: {"auth": base64.b64encode(b"ada:wrong").decode()}}})
        )
        assert "stored login was refused" in image_failure(own.client.images.pull, name).message


def test_a_registrys_certificate_is_checked(own, registry, scratch, monkeypatch):
    push(registry, "tls:1", layer("a"))
    key, cert = registries.certificate(scratch)
    with registries.registry(registry.storage, tls={"key": str(key), "certificate": str(cert)}) as secure:
        assert "SSL_CERT_FILE" in image_failure(own.client.images.pull, f"{secure.address}/tls:1").message
        own.client.stop_server()
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        assert own.client.images.pull(f"{secure.address}/tls:1").layers == 1


@pytest.mark.parametrize("command", [["image", "pull"], ["create", "--image"]])
def test_a_terminal_gets_a_progress_bar(own, proxy, large, command):
    name, digest = large
    proxy.faults[digest], shown = ["stall"], b""
    ours, theirs = pty.openpty()
    env = own.env | {"TERM": "xterm", "COLUMNS": "150"}
    with subprocess.Popen([*SANDYARD, *command, name], env=env, stderr=theirs, stdout=subprocess.DEVNULL) as cli:
        while b"0.5/1.0 MiB" not in shown:
            shown += os.read(ours, 4096)
        proxy.released.set()
    os.close(ours), os.close(theirs)
    assert (cli.returncode, f"downloading {name}".encode() in shown) == (0, True)


def test_the_remains_of_pulls_are_kept_for_the_next_try_within_the_caches_limit(own, registry, proxy):
    own.configure('[images]\nmax_size = "2200K"')
    for number in range(6):
        push(registry, f"cut:{number}", data := layer("f", LARGE))
        proxy.faults[digest_of(data)] = ["stall"]
        box = own.client.create(image=f"{proxy.address}/cut:{number}", wait=False)
        eventually(lambda box=box: (now := box.info().progress) and now.done >= LARGE // 2)
        box.cancel()
    image_failure(own.client.images.pull, f"{registry.address}/typo:1")
    assert LARGE < sum(path.stat().st_size for path in stored(own)) < 2200 << 10
    own.client.images.pull(f"{proxy.address}/cut:5")
    assert ranges_of(proxy, digest_of(data))[-1]


def test_a_pull_does_not_replace_an_imported_image(own, registry):
    own.client.images.import_(io.BytesIO(layer("mine")), name := push(registry, "same:1", layer("theirs")))
    with pytest.raises(SandyardError, match="delete it first"):
        own.client.images.pull(name)
    assert files_in(own.client, name) == ["mine"]


def test_an_image_that_was_built_in_an_engine_is_not_mistaken_for_a_registrys(own, registry, docker):
    own.configure(f'[backends.local]\ndriver = "local"\n{docker.table()}')
    docker.docker("tag", "localhost/base:1", name := push(registry, "built:1", layer("theirs")))
    try:
        assert "theirs" not in files_in(own.client, name)
        assert "theirs" in files_in(own.client, name, backend="local")
        assert "theirs" not in files_in(own.client, name, backend="docker")
    finally:
        docker.docker("rmi", name)
