"""What hosted clusters and busy nodes do, played by a stand-in for the API server, or given as a pod's status."""

import json
import ssl
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from pydantic import ValidationError

from sandyard.backends.contract import BackendError, Installation
from sandyard.backends.kubernetes import status
from sandyard.backends.kubernetes.api import Api
from sandyard.backends.kubernetes.driver import KubernetesDriver
from support.engines import run
from support.harness import free_port

CONTEXT = "gke_acme_europe-west4_evals"
EVERYTHING = {"metadata": {"uid": "1"}, "spec": {}, "items": [], "handler": "runsc"}
WARDEN = (
    'admission webhook "warden-validating.common-webhooks.networking.gke.io" denied the request: GKE Warden rejected '
    'the request because it violates one or more constraints.\nViolations details: {"[denied by '
    "autogke-default-linux-capabilities]\":[\"linux capability 'NET_ADMIN' on container 'sandbox' not allowed\"]}"
)


@asynccontextmanager
async def serving(scratch, answer, tls=None, authority=None, **keys):
    """Gives the options of a backend whose API server is `answer`. Where that returns None, it has everything."""

    async def handle(request):
        response = await answer(request)
        return web.json_response(EVERYTHING) if response is None else response

    app, port = web.Application(client_max_size=1 << 22), free_port()
    app.router.add_route("*", "/{path:.*}", handle)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
    cluster = {"server": f"{'https' if tls else 'http'}://127.0.0.1:{port}"}
    cluster |= {"certificate-authority": str(authority)} if authority else {}
    contexts, clusters = [{"name": CONTEXT, "context": {"cluster": "a"}}], [{"name": "a", "cluster": cluster}]
    (scratch / "config").write_text(json.dumps({"contexts": contexts, "clusters": clusters}))
    try:
        yield KubernetesDriver.Options(kubeconfig=str(scratch / "config"), context=CONTEXT, **keys)
    finally:
        await runner.cleanup()


async def problem_of(scratch, answer, *arguments, **keys):
    async with serving(scratch, answer, *arguments, **keys) as options:
        driver = KubernetesDriver(Installation("", scratch, scratch), options)
        try:
            return (await driver.capabilities()).problem
        finally:
            await driver.close()


async def as_usual(_):
    return None


def old_authority(folder, name):
    """Returns a server's TLS context, and its CA. Neither certificate has a key identifier."""
    ca, ca_key, cert, key = (folder / f"{name}-{part}.pem" for part in ("ca", "ca-key", "cert", "key"))
    new = "openssl", "req", "-x509", "-config", "/dev/null", "-newkey", "ed25519", "-nodes"
    bare = "-addext", "subjectKeyIdentifier=none", "-addext", "authorityKeyIdentifier=none"
    run(*new, *bare, "-subj", f"/CN={name}", "-addext", "basicConstraints=CA:TRUE", "-keyout", ca_key, "-out", ca)
    server = "-subj", "/CN=api", "-addext", "subjectAltName=IP:127.0.0.1"
    run(*new, *bare, *server, "-CA", ca, "-CAkey", ca_key, "-keyout", key, "-out", cert)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    return tls, ca


async def test_the_ca_of_an_older_cluster_is_accepted_and_another_is_not(scratch, monkeypatch):
    usual = ssl.create_default_context

    def as_since_python_3_13(*arguments, **options):
        context = usual(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_since_python_3_13)
    (tls, authority), (_, other) = old_authority(scratch, "ours"), old_authority(scratch, "other")
    assert await problem_of(scratch, as_usual, tls, authority) is None
    assert "CERTIFICATE_VERIFY_FAILED" in (await problem_of(scratch, as_usual, tls, other)).detail


async def test_a_throttled_call_or_stream_is_tried_again_unless_the_wait_is_too_long(scratch):
    waits = {"pods": ["0", "0"], "exec": ["0"], "events": ["3600"]}

    async def answer(request):
        if left := waits[request.path.rpartition("/")[2]]:
            return web.Response(status=429, text="Too many requests", headers={"Retry-After": left.pop()})
        if request.path.endswith("exec"):
            await (socket := web.WebSocketResponse(protocols=["v4.channel.k8s.io"])).prepare(request)
            await socket.send_bytes(b"\1hello")
            return socket
        return None

    async with serving(scratch, answer) as options:
        api = Api(options)
        try:
            assert await api.call("", "POST", "pods", {}) == EVERYTHING
            (await api.execute("", "pod", "sandbox", ["true"], 15)).close()
            with pytest.raises(BackendError, match="Too many requests") as raised:
                await api.call("", "GET", "events")
        finally:
            await api.close()
    assert (raised.value.failure.category, raised.value.effect) == ("capacity_unavailable", "none")
    assert not any(waits.values())


async def test_autopilots_refusal_of_net_admin_comes_with_the_command_that_allows_it(scratch):
    async def answer(request):
        return web.json_response({"reason": "", "message": WARDEN}, status=400) if "dryRun" in request.query else None

    problem = await problem_of(scratch, answer)
    assert "needs NET_ADMIN to take its own network down" in problem.detail
    assert problem.remedy == (
        "gcloud container clusters update evals --location europe-west4 --project acme "
        "--workload-policies=allow-net-admin"
    )


@pytest.mark.parametrize(("handlers", "works"), [([["runc"]], False), ([["runc"], ["runsc"]], True), ([[]], True)])
async def test_a_runtime_class_whose_handler_no_node_has_is_down(scratch, handlers, works):
    nodes = [
        {"metadata": {"labels": {"kubernetes.io/arch": "amd64"}}, "status": {"runtimeHandlers": listed}}
        for listed in ([{"name": name} for name in names] for names in handlers)
    ]

    async def answer(request):
        return web.json_response({"items": nodes}) if request.path.endswith("/nodes") else None

    problem = await problem_of(scratch, answer, runtime_class="gvisor")
    assert problem is None if works else "none of its nodes has the handler runsc" in problem.detail


async def test_a_pod_for_gkes_spot_nodes_may_be_evicted(scratch):
    pods = []

    async def answer(request):
        pods.extend([await request.json()] if "dryRun" in request.query else [])

    await problem_of(scratch, answer, node_selector={"cloud.google.com/gke-spot": "true"})
    assert "cluster-autoscaler.kubernetes.io/safe-to-evict" not in pods[0]["metadata"]["annotations"]


@pytest.mark.parametrize("key", ["pod_labels", "pod_annotations"])
def test_the_config_cannot_replace_sandyards_own_marks(key):
    with pytest.raises(ValidationError, match="choose another name"):
        KubernetesDriver.Options(**{key: {"sandyard.installation": "other"}})


def waiting(reason, message):
    container = {"name": "sandbox", "image": "denied:1", "state": {"waiting": {"reason": reason, "message": message}}}
    return {"spec": {}, "status": {"containerStatuses": [container]}}


@pytest.mark.parametrize(
    ("reason", "message", "lasting"),
    [
        ("ErrImagePull", "pull QPS exceeded", False),
        ("ErrImagePull", "429 Too Many Requests - toomanyrequests: You have reached your pull rate limit", False),
        ("ErrImagePull", 'failed to resolve "docker.io/library/denied:1": dial tcp: i/o timeout', False),
        ("ErrImagePull", "pull access denied, repository does not exist or may require authorization", True),
        ("ErrImagePull", "no match for platform in manifest: not found", True),
        ("ImagePullBackOff", 'Back-off pulling image "denied:1"', False),
        ("ImagePullBackOff", 'Back-off pulling image "denied:1": ErrImagePull: 401 Unauthorized', True),
        ("RegistryUnavailable", "image pull failed because the registry is unavailable", False),
        ("ErrImageNeverPull", "is not present with pull policy of Never", True),
        ("CreateContainerError", "context deadline exceeded", False),
        ("CreateContainerError", "no users found", True),
    ],
)
def test_a_node_is_waited_for_only_where_its_next_try_may_succeed(reason, message, lasting):
    assert status.start_problem(waiting(reason, message), None).lasting == lasting


def test_the_cause_of_a_failed_pull_is_kept_while_the_node_backs_off():
    first = status.start_problem(waiting("ErrImagePull", "pull QPS exceeded"), None)
    assert status.start_problem(waiting("ImagePullBackOff", 'Back-off pulling image "denied:1"'), first) == first
