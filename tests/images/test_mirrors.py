"""Mirrors and rate limits, with real registries. Docker Hub's refusals come from a proxy that stands in for it."""

import asyncio
import email.utils
import json
import time

import httpx2
import pytest

from sandyard.images.refusals import LoginAttempt, refusal
from sandyard.images.settings import ImageSettings, Mirror
from sandyard.testing.images import digest_of
from support import harness
from support import registry as registries
from support.images import files_in, image_failure, layer

pytestmark = pytest.mark.engines

_SPENT = "You have reached your unauthenticated pull rate limit. https://www.docker.com/increase-rate-limit"
PULL_LIMIT = 429, json.dumps({"errors": [{"code": "TOOMANYREQUESTS", "message": _SPENT}]}).encode(), []


@pytest.fixture
def mirror(registry):
    with registries.proxy_to(registry) as made:
        yield made


def use_mirrors(home, registry, *mirrors, more=""):
    home.configure(f'[images]\n{more}\n[images.mirrors]\n"{registry}" = {json.dumps(mirrors)}')


def test_a_pull_limit_is_named_with_the_login_that_lifts_it_and_is_not_retried(offline, new_client, registry, proxy):
    registry.push_layers("limited:1", layer("a"))
    offline.configure(f'[images]\nprivate_registries = ["{proxy.address}"]')
    for tenant, whose in (None, ""), ("acme", " as tenant acme"):
        for answer in PULL_LIMIT, (429, b"", [("Retry-After", "3600")]):
            proxy.faults["1"], proxy.requests = [answer], []
            error = image_failure(new_client(tenant).images.pull, f"{proxy.address}/limited:1")
            assert (error.details["cause"], error.retryable, len(proxy.requests)) == ("rate_limited", True, 1)
            assert f"`sandyard image login {proxy.address}`{whose} to lift it" in error.message
    assert "try again in 1h" in error.message


def test_docker_hubs_limit_is_told_apart_for_an_account():
    headers = {"ratelimit-limit": "200;w=21600", "ratelimit-remaining": "0;w=21600"}
    login = LoginAttempt("docker.io", "default", found=True)
    error = asyncio.run(refusal(httpx2.Response(429, headers=headers), "docker.io", login))
    assert error.message.startswith("Docker Hub's pull limit of 200 in 6h is reached for the account")


def test_a_limit_on_bursts_is_waited_out(offline, registry, proxy):
    registry.push_layers("burst:1", data := layer("a"))
    until = int(time.time()) + 2
    proxy.faults["1"] = [(429, b"", [("Retry-After", email.utils.formatdate(until, usegmt=True))])]
    proxy.faults[digest_of(data)] = [(429, b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "Rate exceeded"}]}')]
    assert offline.client.images.pull(f"{proxy.address}/burst:1").added_at.timestamp() >= until


def test_a_pull_through_cache_serves_docker_hubs_names_to_every_tenant(offline, new_client, registry, scratch):
    registry.push_layers("library/cached:1", layer("cached"))
    with registries.registry(scratch / "cache", mirror_of=registry) as cache:
        use_mirrors(offline, "index.docker.io", f"http://{cache.address}/")
        assert files_in(offline.client, "cached:1") == ["cached"]
        other = new_client("acme")
        assert other.images.pull("cached:1").name == "cached:1"
        assert "private_registries" in image_failure(other.images.pull, f"{cache.address}/library/cached:1").message
        use_mirrors(offline, "docker.io", cache.address, more='[policy]\nimages = ["other:*"]')
        assert harness.refusal(other.images.pull, "cached:1").code == "POLICY_DENIED"


def test_mirrors_are_asked_in_order_and_the_registry_not_at_all(offline, registry, proxy, mirror):
    registry.push_layers("project/ordered:1", layer("mirrored"))
    down = f"127.0.0.1:{harness.free_port()}"
    use_mirrors(offline, proxy.address, down, f"{mirror.address}/empty", f"{mirror.address}/v2/project/")
    assert files_in(offline.client, f"{proxy.address}/ordered:1") == ["mirrored"]
    query = f"?ns={proxy.address.replace(':', '%3A')}"
    paths = [f"/v2/{prefix}/ordered/manifests/1{query}" for prefix in ("empty", "project")]
    assert ([path for path, _ in mirror.seen[:2]], proxy.seen) == (paths, [])


@pytest.mark.parametrize(
    ("part", "fault"),
    [
        ("manifest", 503),
        ("manifest", 403),
        ("manifest", PULL_LIMIT),
        ("manifest", (200, b"<html>Sign in</html>")),
        ("layer", 404),
        ("layer", (200, b"other bytes")),
    ],
    ids=["down", "denied", "limited", "html", "incomplete", "corrupt"],
)
def test_the_registry_serves_what_its_mirror_cannot(offline, registry, proxy, mirror, part, fault):
    registry.push_layers("fallback:1", data := layer("a", 100))
    mirror.faults[asked := "1" if part == "manifest" else digest_of(data)] = [fault]
    use_mirrors(offline, proxy.address, mirror.address)
    assert offline.client.images.pull(f"{proxy.address}/fallback:1").layers == 1
    assert (proxy.requests[0], mirror.requests.count((asked, None))) == ((asked, None), 1)


def test_a_busy_mirror_is_waited_for_when_the_registry_cannot_serve(offline, registry, proxy, mirror):
    registry.push_layers("busy:1", layer("a"))
    use_mirrors(offline, proxy.address, mirror.address)
    proxy.faults["1"], mirror.faults["1"] = [PULL_LIMIT] * 2, [429, 503]
    assert offline.client.images.pull(f"{proxy.address}/busy:1").layers == 1
    message = image_failure(offline.client.images.pull, f"{proxy.address}/typo:1").message
    assert ("pull limit" in message, f"mirror {mirror.address} failed too" in message) == (True, True)


def test_a_mirror_gets_its_own_login_and_never_the_registrys(offline, new_client, registry, proxy, scratch):
    registry.push_layers("guarded:1", layer("a"))
    with registries.guarded(registry.storage, "basic", scratch) as guarded, registries.proxy_to(guarded) as mirror:
        use_mirrors(offline, guarded.address, mirror.address, more=f'private_registries = ["{guarded.address}"]')
        (scratch / "config.json").write_text(json.dumps({"auths": {guarded.address: {"auth": registries.BASIC}}}))
        owner, name = new_client(DOCKER_CONFIG=scratch), f"{guarded.address}/guarded:1"
        assert (owner.images.pull(name).layers, {login for _, login in mirror.seen}) == (1, {None})

        (scratch / "config.json").write_text(json.dumps({"auths": {mirror.address: {"auth": registries.BASIC}}}))
        assert owner.images.pull(name).layers == 1
        assert image_failure(new_client("acme").images.pull, name).details["cause"] == "denied"


def test_a_mirror_gives_a_tenant_no_way_to_a_private_registry(offline, new_client, registry, mirror):
    name = registry.push_layers("internal:1", layer("a"))
    use_mirrors(offline, registry.address, mirror.address)
    assert ("private_registries" in image_failure(new_client("acme").images.pull, name).message, mirror.seen) == (
        True,
        [],
    )


def test_a_mirror_is_read_as_docker_containerd_and_podman_write_it():
    table = {"https://Index.Docker.io/": " HTTPS://A.example.org/v2/ ", "docker.io": ["http://b.example.org:80/v2/x/y"]}
    assert ImageSettings(mirrors=table).mirrors == {
        "docker.io": [Mirror("a.example.org", "", plain=False), Mirror("b.example.org:80", "x/y", plain=True)]
    }


def test_a_bad_mirror_is_refused_by_its_line_without_quoting_it(offline):
    for line, said in {
        'docker.io = ["a.invalid"]': "in quotes",
        '"docker.io" = ["https://ada:hunter2@a.invalid"]': "sandyard image login",
        '"docker.io" = ["ftp://a.invalid"]': "HOST[:PORT]",
        '"docker.io" = ["a.invalid, b.invalid"]': "HOST[:PORT]",
        '"docker.io" = [5000]': "HOST[:PORT]",
        '"hub" = ["a.invalid"]': "registry's host",
        f'"docker.io" = {json.dumps(["a.invalid"] * 17)}': "at most 16",
    }.items():
        offline.configure(f"[images.mirrors]\n{line}")
        message = harness.refusal(offline.client.images.pull, "127.0.0.1:1/a").message
        assert (said in message, "line 2" in message, "hunter2" in message) == (True, True, False), message
