"""Stored output has a total cap, and its room comes back to the disk."""

import os
import sqlite3
from contextlib import closing

import pytest

from sandyard.testing.target import eventually
from support.harness import Served, refusal

MEGABYTE = "head -c 1000000 /dev/urandom"


def database_of(own):
    [path] = (own.home / "store").glob("*.db")
    return path


def test_the_tenant_with_the_most_loses_its_oldest_output(own):
    own.configure('[server]\nmax_stored_output = "8M"')
    with Served(own) as served, served.client("quiet").create() as quiet, served.client("loud").create() as loud:
        first = quiet.exec(MEGABYTE)
        results = [loud.exec(MEGABYTE) for _ in range(30)]
        quiet.delete(), loud.delete()
        assert quiet.process(first.id).wait().stdout_bytes == first.stdout_bytes
        kept = [loud.process(result.id).wait().ok for result in results]
    assert (kept == sorted(kept), 4 <= sum(kept) <= 8) == (True, True)
    assert database_of(own).stat().st_size < 12 << 20


def test_the_dropped_output_of_a_command_that_was_cut_short_is_not_taken_for_none(own):
    own.configure('[server]\nmax_stored_output = "4M"')
    with own.client.create() as box:
        process = box.spawn("echo hello; sleep 600")
        eventually(lambda: [*process.stream(follow=False)])
        box.stop(), box.resume()
        assert own.cli("process", "logs", box.id, process.id).stdout == "hello\n"
        for _ in range(8):
            box.exec(MEGABYTE)
        assert refusal(lambda: [*process.stream(follow=False)]).subtype == "output_lost"
        assert own.json("process", "logs", box.id, process.id)[1]["ok"] is False


@pytest.mark.parametrize("auto_vacuum", ["NONE", "INCREMENTAL"], ids=["made by 0.1.0", "made since"])
def test_a_database_that_is_over_the_cap_shrinks(own, auto_vacuum):
    with own.client.create() as box:
        results = [box.exec(MEGABYTE) for _ in range(30)]
    own.client.stop_server()
    with closing(sqlite3.connect(path := database_of(own))) as database:
        database.executescript(f"PRAGMA auto_vacuum={auto_vacuum}; VACUUM")
    assert path.stat().st_size > 30_000_000

    own.configure('[server]\nmax_stored_output = "4M"')
    own.server()
    eventually(lambda: path.stat().st_size < 10 << 20)
    assert box.process(results[-1].id).wait().stdout_bytes == results[-1].stdout_bytes


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a small disk")
def test_sandboxes_that_print_more_than_the_disk_holds_stop_no_create(small_disk_home):
    own = small_disk_home("160m")
    for _ in range(3):
        with own.client.create() as box:
            assert all(box.exec(MEGABYTE).ok for _ in range(25))
    with own.client.create() as box:
        assert box.exec("true").ok
