"""The values of `env` leave the home with the last thing that needs them."""

import json
import random
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from sandyard import ErrorCode
from sandyard.home import Home
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, State
from sandyard.server.store import sandboxes
from sandyard.server.store.records import Origin, SandboxRecord
from sandyard.server.store.sqlite import Sqlite
from sandyard.testing.target import eventually
from support.harness import installation, refusal
from support.releases import RELEASES, restored

VALUE = "hush-3c1f9a7e55"


@pytest.fixture
def own(scratch):
    """It is always on SQLite, whose files these tests read."""
    with installation(scratch / "home") as made:
        yield made


def holders(own, value=VALUE):
    files = [*own.home.glob("store/*"), own.home / "server.log"]
    return [path.name for path in files if value.encode() in path.read_bytes()]


def query(own, statement):
    with closing(sqlite3.connect(Home.locate(own.home).database)) as database:
        return database.execute(statement).fetchall()


def test_they_are_in_no_file_of_the_store_after_the_delete(own):
    own.configure('[policy.unless_approved]\nmax_ttl = "1h"')
    request = {"env": {"SHORT": VALUE, "LONG": VALUE * 2000}, "ttl": "2h", "request_id": "create-1"}
    own.client.approvals.approve(refusal(own.client.create, **request).details["approval_id"])
    box = own.client.create(**request)
    box.stop()
    box.resume()
    box.exec('test "$SHORT" = "$OWN"', env={"OWN": VALUE}, check=True)
    box.delete()
    eventually(lambda: not holders(own))
    hashes = query(own, "SELECT body_hash FROM operations WHERE kind IN ('create', 'exec')")
    assert [each.partition(":")[0] for (each,) in hashes] == ["keyed"] * 2
    assert refusal(own.client.create, **request | {"env": {"SHORT": "", "LONG": ""}}).code == ErrorCode.CONFLICT
    again = own.json(
        "create", "--ttl", "2h", "--request-id", "create-1", *(f"--env={k}={v}" for k, v in request["env"].items())
    )[1]
    assert box.id in json.dumps(again) and "request_id_reused" not in json.dumps(again)


def test_a_fork_a_snapshot_and_a_template_keep_them_only_while_they_need_them(own):
    box = own.client.create(env={"KEPT": "kept-" + VALUE, "REPLACED": "replaced-" + VALUE})
    fork = box.fork(env={"REPLACED": "new"})
    box.delete()
    eventually(lambda: not holders(own, "replaced-" + VALUE))
    assert fork.exec("echo $KEPT $REPLACED | rev").stdout == f"kept-{VALUE} new"[::-1] + "\n"
    own.client.templates.create("ready", snapshot=fork.snapshot("saved").name)
    fork.delete()
    with own.client.create(template="ready") as later:
        assert later.exec("echo $KEPT | rev").stdout == f"kept-{VALUE}"[::-1] + "\n"
    own.client.templates.delete("ready")
    own.client.snapshots.delete("saved")
    eventually(lambda: not holders(own))


async def test_none_is_left_behind_when_rows_move_between_pages(tmp_path):
    chance, live, origin = random.Random(2), [], Origin(config="", environment={})

    def rewrite(db, record, **changes):
        failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message="m" * chance.randrange(900))
        sandboxes.save(db, record := replace(record, failure=failure, **changes))
        return record

    def churn(db):
        for number in range(3000):
            request = SandboxRequest(env={"A": VALUE * chance.choice([1, 1, 5, 20])})
            live.append(SandboxRecord(f"sbx-{number:016x}", "t", "o", "r", request, request, origin, 0))
            sandboxes.add(db, live[-1])
            live.append(rewrite(db, live.pop(chance.randrange(len(live)))))
            while len(live) > (20 if number < 2999 else 0):
                rewrite(db, live.pop(chance.randrange(len(live))), state=State.FAILED, ended_at=1)

    with closing(Sqlite(tmp_path / "store/db")) as database:
        await database.run(churn)
        assert await database.run(database.empty_log)
        assert [path.name for path in tmp_path.glob("store/*") if VALUE.encode() in path.read_bytes()] == []


def test_those_that_an_earlier_release_kept_are_erased(scratch):
    release = scratch / "release"
    release.mkdir()
    for path in RELEASES[0].iterdir():
        (release / path.name).write_bytes(path.read_bytes())
    variables = json.dumps({"A": VALUE})
    with (release / "store.sql").open("a") as dump:
        dump.write(f"""
            PRAGMA secure_delete=OFF;
            UPDATE sandboxes SET asked = json_set(asked, '$.env', json('{variables}')),
                request = json_set(request, '$.env', json('{variables}')) WHERE name = 'deleted';
            INSERT INTO settings VALUES ('gone', '{VALUE * 2000}');
            DELETE FROM settings WHERE key = 'gone';
        """)
    (root := scratch / "root").mkdir()
    with restored(release, root) as old:
        eventually(lambda: not holders(old))
        assert old.client.connect("deleted").latest.state.final
        assert query(old, "SELECT 1 FROM operations WHERE kind = 'create' AND body_hash NOT LIKE 'keyed:%'") == []
