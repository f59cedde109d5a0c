"""A pause, a resume and a new timeout are one recorded change each, so a crash cannot leave half of one."""

import time
from contextlib import suppress

import httpx2
import pytest

from sandyard.testing.target import eventually
from support.harness import Served, is_gone


def post_and_crash(own, box, route, body=None, *, kill=False):
    """To a shared server, which dies in the call or, with `kill`, right after it."""
    served = Served(own)
    headers = {"X-API-Key": served.key("default", "admin").key}
    with suppress(httpx2.TransportError):
        httpx2.post(
            f"{served.url}/sandboxes/{box.id}/{route}", json=body, headers=headers, timeout=60
        ).raise_for_status()
    if kill:
        served.process.kill()
    assert served.process.wait(30) == -9


def seconds_left(box):
    return box.info().expires_at.timestamp() - time.time()


@pytest.fixture
def backend(own):
    [made] = own.fleet(own.faulty("only"))
    return made


def test_a_pause_and_a_resume_that_a_crash_interrupts_are_finished_whole(own, backend):
    box = own.client.create(ttl="1h")
    backend.next("set_paused", "crash")
    post_and_crash(own, box, "pause")
    eventually(lambda: box.info().state == "paused")
    assert (box.latest.on_expiry, seconds_left(box) > 86_000) == ("stop", True)

    backend.next("set_paused", "crash")
    post_and_crash(own, box, "connect", {"timeout": 200})
    eventually(lambda: box.info().state == "ready")
    assert (box.latest.on_expiry, 100 < seconds_left(box) <= 200) == ("delete", True)


def test_a_shorter_timeout_that_a_crash_interrupts_holds(own, backend):
    box = own.client.create(ttl="1h")
    backend.next("extend", "crash")
    post_and_crash(own, box, "timeout", {"timeout": 200})
    assert 100 < seconds_left(box) <= 200


@pytest.mark.matrix
def test_a_pause_that_runs_out_while_no_server_runs_keeps_the_files(own):
    own.configure('[e2b]\nkeep_paused = "2s"')
    box = own.client.create(ttl=8)
    box.files.write("f", "kept")
    launcher = own.launcher_of(box)
    post_and_crash(own, box, "pause", kill=True)
    eventually(lambda: is_gone(launcher))
    eventually(lambda: box.info().state == "stopped")
    box.resume(60)
    assert box.files.read("f") == b"kept"
