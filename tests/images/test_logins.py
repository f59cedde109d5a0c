"""The logins and certificates that Docker and Podman keep, and logins after a redirect, with real registries."""

import asyncio
import base64
import json
import os
import shutil
import subprocess

import pytest

from sandyard.images.credentials import host_login
from sandyard.model.image import ImageError
from support import registry as registries
from support.images import files_in, image_failure, layer

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def guarded(registry, module_scratch):
    """It gives `public/app:1` to anyone, and the others for a login."""
    for name in ("public/app:1", "team/app:1", "teammate/app:1"):
        registry.push_layers(name, layer("a"))
    with registries.guarded(registry.storage, "token", module_scratch) as made:
        yield made


def auths(*keys):
    return json.dumps({"auths": {key: {"auth": registries.BASIC} for key in keys}})


@pytest.mark.parametrize("place", ["run/containers/auth.json", "config/containers/auth.json", "named.json"])
def test_podmans_login_serves_its_namespace_and_only_the_owner(offline, new_client, registry, guarded, scratch, place):
    (path := offline.user / place).parent.mkdir(parents=True, exist_ok=True)
    with registries.guarded(registry.storage, "basic", scratch) as basic:
        login = "--tls-verify=false", "-u", registries.USER, "--password-stdin", f"{basic.address}/team"
        subprocess.run(["skopeo", "login", "--authfile", path, *login], input=registries.PASSWORD.encode(), check=True)
        offline.configure(f'[images]\nprivate_registries = ["{basic.address}"]')
        owner = new_client(REGISTRY_AUTH_FILE=path if place == "named.json" else None)
        assert owner.images.pull(f"{basic.address}/team/app:1").layers == 1
        assert "no login is stored" in image_failure(owner.images.pull, f"{basic.address}/teammate/app:1").message
        other = new_client("acme")
        assert "no login is stored" in image_failure(other.images.pull, f"{basic.address}/team/app:1").message


def test_docker_auth_config_is_the_callers_own_and_is_never_stored(offline, new_client, guarded):
    name = f"{guarded.address}/team/app:1"
    offline.configure(f'[images]\nprivate_registries = ["{guarded.address}", "{guarded.token_service}"]')
    assert files_in(new_client(DOCKER_AUTH_CONFIG=auths(guarded.address)), name) == ["a"]
    assert "no login is stored" in image_failure(new_client("acme").images.pull, name).message
    assert "no login is stored" in image_failure(new_client(DOCKER_AUTH_CONFIG=None).images.pull, name).message
    too_long = new_client(DOCKER_AUTH_CONFIG="{" * 100_000)
    assert "DOCKER_AUTH_CONFIG cannot be read: it is larger" in image_failure(too_long.images.pull, name).message
    files = [*offline.home.glob("store/*"), offline.home / "server.log"]
    assert [path for path in files if path.is_file() and registries.BASIC.encode() in path.read_bytes()] == []


def test_a_file_that_cannot_be_read_is_named_only_for_an_image_that_needs_a_login(new_client, guarded, scratch):
    (scratch / "auth.json").write_text('{"auths": {\n,}}')
    client = new_client(REGISTRY_AUTH_FILE=scratch / "auth.json")
    assert client.images.pull(f"{guarded.address}/public/app:1").layers == 1
    message = image_failure(client.images.pull, f"{guarded.address}/team/app:1").message
    assert f"{scratch}/auth.json cannot be read: it is not JSON at line 2" in message


def user_for(scratch, registry, repository, **files):
    for name, text in files.items():
        (scratch / f"{name}.json").write_text(text)
    environment = {"DOCKER_CONFIG": str(scratch), "REGISTRY_AUTH_FILE": str(scratch / "auth.json")}
    login = asyncio.run(host_login(registry, repository, environment))
    return login and login.user


def test_the_longest_namespace_counts_and_only_dockers_file_lends_one_to_the_whole_registry(scratch):
    def named(*keys):
        entries = {key: {"auth": base64.b64encode(f"{key.rpartition('/')[2]}x:y".encode()).decode()} for key in keys}
        return json.dumps({"auths": entries | {"docker.io/a/empty": {}}})

    podmans = named("https://index.docker.io/v1/", "docker.io/a", "docker.io/a/b", "other.invalid/a")
    found = [user_for(scratch, "docker.io", name, auth=podmans) for name in ("a/b", "a/b/c", "a/bc", "a/empty", "c/d")]
    assert found == ["bx", "bx", "ax", "ax", "x"]
    assert user_for(scratch, "other.invalid", "c") is None
    assert user_for(scratch, "other.invalid", "c", config=named("other.invalid/v2")) == "v2x"


@pytest.mark.parametrize("entry", ["hunter2", {"auth": "ada:hunter2"}, {"username": "ada", "password": ["hunter2"]}])
def test_a_malformed_entry_is_named_without_quoting_it(scratch, entry):
    with pytest.raises(ImageError, match=r"for a\.invalid") as raised:
        user_for(scratch, "a.invalid", "app", auth=json.dumps({"auths": {"a.invalid": entry}}))
    assert "hunter2" not in raised.value.message


def test_a_host_that_a_registry_redirects_to_gets_its_own_login_and_no_other(offline, new_client, guarded, proxy):
    proxy.redirect = lambda path: f"http://{guarded.address}{path.replace('/short/', '/public/')}"
    assert new_client().images.pull(f"{proxy.address}/short/app:1").layers == 1

    name = f"{proxy.address}/team/app:1"
    message = image_failure(new_client(DOCKER_AUTH_CONFIG=auths(proxy.address)).images.pull, name).message
    assert f"no login is stored for it; check the name, or use `sandyard image login {guarded.address}`" in message
    assert new_client(DOCKER_AUTH_CONFIG=auths(f"{guarded.address}/team")).images.pull(name).layers == 1
    assert {login for _, login in proxy.seen} == {None}

    offline.configure(f'[tenants.acme]\nshared_images = ["{proxy.address}/*"]')
    assert "no login is stored" in image_failure(new_client("acme").images.pull, name).message


def test_neither_a_token_nor_a_refresh_token_follows_a_redirect(new_client, registry, guarded, proxy):
    with registries.proxy_to(guarded) as front:
        front.faults["1"] = [None, (307, b"", [("Location", f"http://{proxy.address}/v2/team/app/manifests/1")])]
        client = new_client(DOCKER_AUTH_CONFIG=auths(front.address))
        assert client.images.pull(f"{front.address}/team/app:1").layers == 1
        assert (front.seen[1][1][:6], proxy.seen) == ("Bearer", [("/v2/team/app/manifests/1", None)])

        proxy.seen.clear()
        front.faults["1"] = [(401, b"", [("WWW-Authenticate", f'Bearer realm="http://{front.address}/token"')])]
        front.faults["token"] = [(307, b"", [("Location", f"http://{proxy.address}/elsewhere")])]
        login = json.dumps({"auths": {front.address: {"identitytoken": "hunter2"}}})
        image_failure(new_client(DOCKER_AUTH_CONFIG=login).images.pull, f"{front.address}/team/app:1")
        assert (b"hunter2" in front.forms[0], proxy.forms, proxy.seen) == (True, [], [("/elsewhere", None)])


def test_a_redirect_without_end_is_given_up(offline, proxy):
    proxy.redirect = lambda path: path
    assert "redirects without end" in image_failure(offline.client.images.pull, f"{proxy.address}/app:1").message


@pytest.fixture(scope="module")
def certificates(module_scratch):
    return {name: registries.certificate(module_scratch, name) for name in ("tls", "client")}


@pytest.mark.parametrize("root", ["docker", "config/docker", "config/containers"])
def test_a_ca_in_certs_d_is_trusted_for_every_tenant(offline, new_client, registry, certificates, root):
    registry.push_layers("tls:1", layer("a"))
    key, cert = certificates["tls"]
    with registries.registry(registry.storage, tls={"key": str(key), "certificate": str(cert)}) as secure:
        offline.configure(f'[images]\nprivate_registries = ["{secure.address}"]')
        owner, name = new_client(DOCKER_CONFIG=offline.user / "docker"), f"{secure.address}/tls:1"
        assert f"certs.d/{secure.address}/ca.crt" in image_failure(owner.images.pull, name).message
        (folder := offline.user / root / "certs.d" / secure.address).mkdir(parents=True)
        (folder / "ca.crt").write_text("no certificate")
        assert f"{folder}/ca.crt is not a certificate" in image_failure(owner.images.pull, name).message
        shutil.copy(cert, folder / "ca.crt")
        assert [client.images.pull(name).layers for client in (owner, new_client("acme"))] == [1, 1]
    shutil.rmtree(folder)


def test_a_client_certificate_serves_only_the_owner_and_shared_images(
    offline, new_client, registry, proxy, certificates, scratch
):
    registry.push_layers("mutual:1", layer("a"))
    (key, cert), (client_key, client_cert) = certificates["tls"], certificates["client"]
    tls = {"key": str(key), "certificate": str(cert), "clientcas": [str(client_cert)]}
    with registries.registry(registry.storage, tls=tls) as secure:
        offline.configure(f'[images]\nprivate_registries = ["{secure.address}"]')
        (folder := scratch / "certs.d" / secure.address).mkdir(parents=True)
        shutil.copy(cert, folder / "ca.crt")
        owner, name = new_client(DOCKER_CONFIG=scratch), f"{secure.address}/mutual:1"
        assert "wants a client certificate" in image_failure(owner.images.pull, name).message
        os.symlink(client_cert, folder / "client.cert")
        assert "has no client.key" in image_failure(owner.images.pull, name).message
        os.symlink(client_key, folder / "client.key")
        assert owner.images.pull(name).layers == 1
        other = new_client("acme")
        assert "wants a client certificate" in image_failure(other.images.pull, name).message

        offline.configure(f'[tenants.acme]\nshared_images = ["{secure.address}/*", "{proxy.address}/*"]')
        proxy.redirect, moved = lambda path: f"https://{secure.address}{path}", f"{proxy.address}/mutual:1"
        assert (other.images.pull(name).layers, owner.images.pull(moved).layers) == (1, 1)
        assert "wants a client certificate" in image_failure(other.images.pull, moved).message
