"""Each hosted driver, and the S3 store of datasets, behind real proxies."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest
import trustme

from sandyard.outbound import without_login
from sandyard.socks_adapter import http_proxy_for
from support import boat, bohrium, e2b, sylphx, workerd
from support.harness import free_port
from support.proxies import NAME, PASSWORD, Entrance, resolving, running_proxies
from support.s3 import s3_store

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]  # the first installs the proxies and the services


@pytest.fixture(scope="module")
def proxies(module_scratch):
    with running_proxies(module_scratch) as made:
        yield made


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def caller(module_scratch, authority):
    authority.cert_pem.write_to_path(trusted := module_scratch / "ca.pem")
    (hosts := module_scratch / "callers-hosts").write_text(f"127.0.0.1 localhost {NAME}\n")
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command = resolving(hosts, sys.executable, Path(__file__).with_name("caller.py"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env | {"SSL_CERT_FILE": str(trusted)}, cwd=module_scratch, **pipes) as made:
        yield made


class Service:
    def __init__(self, kind, entrance, login, caller):
        self._options = {"environment": sylphx.ENVIRONMENT} if kind == "sylphx" else {}
        self.kind, self._entrance, self._login, self._caller = kind, entrance, login, caller
        path = "/api/v1" * (kind == "boat")
        self.url = f"https://{NAME}:{entrance.tls_port}{path}"
        self.loopback_url = f"http://127.0.0.1:{entrance.plain_port}{path}"

    def problem(self, url=None, *, create=False, **env):
        self._entrance.routes.clear()
        asked = {"kind": self.kind, "url": url or self.url, "create": create, "env": self._login | env}
        asked["options"] = self._options
        print(json.dumps(asked), file=self._caller.stdin, flush=True)
        return json.loads(self._caller.stdout.readline())

    def routes(self, url=None, **options):
        """The ways by which its calls arrive."""
        problem = self.problem(url, **options)
        assert not problem, problem
        return self._entrance.routes


@pytest.fixture(
    scope="module",
    params=[
        "boat",
        "e2b",
        *(pytest.param(kind, marks=pytest.mark.long) for kind in ("bohrium", "cloudflare", "sylphx", "s3")),
    ],
)
def service(request, caller, authority, new_home, module_scratch):
    kind, folder = request.param, Path(tempfile.mkdtemp(prefix="", dir=module_scratch), "s")
    with ExitStack() as stack:
        if kind == "boat":
            url, key = stack.enter_context(boat.StandIn(request.getfixturevalue("shared").client)).url, boat.KEY
        elif kind == "cloudflare":
            url, key = stack.enter_context(workerd.Workerd(folder)).url, workerd.KEY
        elif kind == "s3":
            url = (store := stack.enter_context(s3_store(folder))).url
        else:
            served = stack.enter_context(e2b.provider(new_home, folder))
            front = stack.enter_context(bohrium.Bohrium(served.port)) if kind == "bohrium" else served
            front = stack.enter_context(sylphx.Sylphx(served)) if kind == "sylphx" else front
            url, key = front.url, served.secret
        login = store.login if kind == "s3" else {"HOSTED_TEST_KEY": key}
        made = Service(kind, stack.enter_context(Entrance(urlsplit(url).port, authority)), login, caller)
        if kind == "sylphx":  # its leases have an address of their own, which only the proxies can look up
            front.guest_url = made.url.replace(NAME, f"only-{NAME}")
        yield made


def test_all_calls_go_through_the_proxy_which_looks_the_name_up(service, proxies):
    url = service.url.replace(NAME, f"only-{NAME}")
    assert service.routes(url, HTTPS_PROXY=proxies.http, ALL_PROXY=proxies.socks, create=True) == {"http"}
    assert service.routes(url, https_proxy=proxies.http.removeprefix("http://")) == {"http"}


def test_a_socks_proxy_works_too(service, proxies):
    assert service.routes(service.url.replace(NAME, f"only-{NAME}"), ALL_PROXY=proxies.socks) == {"socks"}
    if service.kind == "s3":  # no other may be reached in the clear
        url = service.loopback_url.replace("127.0.0.1", f"only-{NAME}")
        assert service.routes(url, ALL_PROXY=proxies.socks) == {"socks"}


def test_the_adapter_for_socks_serves_no_other_user_of_the_machine(proxies):
    adapter = http_proxy_for(proxies.socks)
    with httpx2.Client(proxy=without_login(adapter)) as stranger:
        assert stranger.get(f"http://{NAME}:{free_port()}").status_code == 407


def test_no_proxy_exempts_a_host_or_a_domain(service, proxies):
    for exempt in (f"other.test, {NAME}", ".provider.test", "*"):
        assert service.routes(HTTPS_PROXY=proxies.http, NO_PROXY=exempt) == {"direct"}
    assert service.routes(HTTPS_PROXY=proxies.http, NO_PROXY="ider.test,10.0.0.0/8,::1") == {"http"}


def test_a_key_that_is_sent_in_the_clear_to_loopback_passes_no_proxy(service, proxies):
    assert service.routes(service.loopback_url, HTTP_PROXY=proxies.http, ALL_PROXY=proxies.http) == {"direct"}


@pytest.mark.long  # each is retried
def test_a_proxy_that_does_not_work_is_named_without_its_password(service, proxies):
    wrong = proxies.http.replace("@", "x@")
    absent = f"user:{PASSWORD}@127.0.0.1:{free_port()}"
    for proxy in (wrong, f"http://{absent}", f"socks5://{absent}", f"ftp://{absent}"):
        problem = service.problem(HTTPS_PROXY=proxy)
        assert proxy.partition("@")[2] in problem, problem
        assert not re.search("word-1|Traceback", problem), problem
