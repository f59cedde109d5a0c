"""Which proxy the environment names for a URL."""

import os

import pytest

from sandyard import SandyardError
from sandyard.outbound import proxy_for


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", "10.0.0.0/8, fd00::/8,own.test:8443")


@pytest.mark.parametrize("host", ["10.1.2.3:9000", "[fd00::1]", "own.test:8443", "localhost", "127.0.0.9", "[::1]:80"])
def test_loopback_and_the_networks_and_ports_in_no_proxy_are_reached_directly(host):
    assert proxy_for(f"https://{host}/v1") is None


@pytest.mark.parametrize("host", ["11.1.2.3", "own.test", "localhost.test"])
def test_any_other_host_is_reached_through_the_proxy_for_its_scheme(host):
    assert (proxy_for(f"https://{host}"), proxy_for(f"http://{host}")) == ("http://proxy.test:3128", None)


@pytest.mark.parametrize("proxy", ["socks4://a:secret@p.test", "http://a:secret@p.test:x", "http://a:secret/1@p.test"])
def test_a_proxy_that_cannot_be_used_is_named_without_its_login(proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", proxy)
    with pytest.raises(SandyardError, match=r"ALL_PROXY is \w+://p.test"):
        proxy_for("http://store.test")
