"""What passes between services, and what does not."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

from sandyard.testing.target import eventually
from support.stacks import IDLE, compose_file, fetch, web


@pytest.fixture(scope="module")
def project(module_scratch):
    return compose_file(
        module_scratch / "tiers",
        services={
            "front": web("front", networks=["outer"], ports=["80"]),
            "api": web("api", networks={"outer": {"aliases": ["backend"]}, "inner": {}}),
            "db": web("db", networks={"inner": {"ipv4_address": "10.9.0.7"}}, extra_hosts=["old:10.1.2.3"]),
            "alone": {**IDLE, "network_mode": "none"},
        },
        networks={"outer": {}, "inner": {"internal": True, "ipam": {"config": [{"subnet": "10.9.0.0/24"}]}}},
    )


@pytest.fixture(scope="module")
def stack(place, project):
    with place.client.stacks.up(project) as made:
        yield made


def address(stack, service, network):
    return str(stack.latest.services[service].addresses[network])


def test_services_on_one_port_are_found_by_name_alias_and_address(stack):
    assert [fetch(stack["api"], host) for host in ("front", "api", "db", "10.9.0.7")] == ["front", "api", "db", "db"]
    assert fetch(stack["front"], "backend") == "api"
    assert "10.1.2.3\told" in stack["db"].files.read_text("/etc/hosts")


def test_ping_and_udp_pass(stack):
    assert stack["front"].exec("ping -c1 -W5 api").ok
    # A probe of traceroute's is a UDP packet, and a host answers one that reaches it.
    assert address(stack, "api", "outer") in stack["front"].exec("traceroute -n -m1 -q1 -w5 api | tail -1").stdout


def test_nothing_passes_between_services_that_share_no_network(stack):
    assert "bad address" in stack["front"].exec("wget -qO- http://db/").stderr
    assert not stack["front"].exec("ping -c1 -W1 10.9.0.7").ok
    assert not stack["db"].exec(f"ping -c1 -W1 {address(stack, 'front', 'outer')}").ok
    assert not stack["alone"].exec(f"ping -c1 -W1 {address(stack, 'api', 'outer')}").ok


def test_nothing_passes_between_two_stacks(place, stack, scratch):
    other = compose_file(scratch / "other", services={"one": IDLE, "two": IDLE})
    with place.client.stacks.up(other) as second:
        assert second["one"].exec("ping -c1 -W5 two").ok
        for host in ("api", address(stack, "api", "outer"), address(stack, "front", "outer"), "10.9.0.7"):
            assert not fetch(second["one"], host)


def test_a_published_port_is_forwarded_from_loopback(stack):
    assert httpx2.get(f"http://127.0.0.1:{stack.port('front', 80)}/", trust_env=False).text == "front\n"


def test_the_networks_outlive_the_server_and_a_stop(place, stack):
    place.kill_server()
    eventually(lambda: fetch(stack["front"], "api") == "api")
    assert stack.stop().state == "stopped"
    stack.resume()
    assert (fetch(stack["front"], "api"), fetch(stack["api"], "db")) == ("api", "db")


def test_only_a_service_with_a_way_out_reaches_what_the_request_allows(place, project, scratch):
    (scratch / "index.html").write_text("outside")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=scratch)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        place.configure(place.table + '\n[network]\nhosts = { "a.test" = "127.0.0.1", "b.test" = "127.0.0.1" }\n')
        try:
            with place.client.stacks.up(project, allow=f"a.test:{server.server_port}") as stack:
                reached = {name: fetch(box, f"a.test:{server.server_port}") for name, box in stack.items()}
                assert reached == {"front": "outside", "api": "outside", "db": "", "alone": ""}
                assert (fetch(stack["api"], f"b.test:{server.server_port}"), fetch(stack["api"], "db")) == ("", "db")
        finally:
            server.shutdown()
