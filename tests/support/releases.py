"""What each release left in tests/compatibility: how it is written, and how it is brought back to life."""

import io
import json
import os
import re
import socket
import sqlite3
import sys
import tarfile
import time
from contextlib import closing, contextmanager
from unittest import mock

import httpx2

from sandyard import Client, ErrorCode
from sandyard.backends.linux.launched import this_machine
from sandyard.binaries import host_arch
from sandyard.cli.main import ROOT as COMMAND_LINE
from sandyard.home import Home, socket_address
from sandyard.tasks import Watcher, read_report, run_task, task_schema
from sandyard.testing.images import Member, image_of, tar_of
from support import surfaces
from support.harness import REPO, installation, refusal
from support.relay import relay_to
from support.tasks import saved, task

FOLDER = REPO / "tests/compatibility"
RELEASES = sorted(path.parent for path in FOLDER.glob("*/store.sql"))

# In a recording, these stand for the folder that it was made in and for the machine.
ROOT, MACHINE = "/@root@", "@machine@"

CONFIG = """\
[backends.local]
driver = "local"

[backends.plain]
driver = "host"
path = "/usr/bin:/bin"
price = { per_hour = "3.60", unit = "USD" }

[policy]
pin_backend = "anyone"
min_isolation = "none"

[policy.unless_approved]
max_ttl = "2h"
"""
PLAIN = {"backend": "plain", "isolation": "none", "network": "open", "confirm": True}

# What a server makes again when it is missing.
_LEFT_OUT = "home/store", "home/server.", "home/start.lock", "home/local/templates", "home/local/layers"


def openapi(own):
    own.server()
    with socket_address(own.home / "server.sock") as address:
        transport = httpx2.HTTPTransport(uds=address)
        with httpx2.Client(transport=transport, timeout=120) as http:
            return http.get("http://localhost/openapi.json").raise_for_status().json()


@contextmanager
def with_key(own, key):
    with relay_to(own.home / "server.sock") as relay, Client(relay.url, key) as client:
        yield client


def plain(value):
    """As JSON holds it."""
    return json.loads(json.dumps(value, default=lambda model: model.model_dump(mode="json")))


def _everything(client):
    return sorted(client.list(include_ended=True), key=lambda info: info.id)


def _processes(client):
    return [
        (box, info) for box in (client.connect(each.id) for each in _everything(client)) for info in box.processes()
    ]


def _output(client):
    results = {info.id: box.process(info.id).wait() for box, info in _processes(client)}
    return {key: [each.stdout_bytes.hex(), each.stderr_bytes.hex(), each.truncated] for key, each in results.items()}


# A recording holds its own release's answers, under these names. Add to them, and leave the old ones as they are.
QUESTIONS = {
    "sandboxes": _everything,
    "events": lambda client: client.events(),
    "processes": lambda client: [info for _, info in _processes(client)],
    "output": _output,
    "receipts": lambda client: [client.receipt(name) for name in ("create-1", "exec-1", "write-1", "stop-1")],
    "usage": lambda client: client.usage(["backend", "task"], since="2020-01-01").items,
    "keys": lambda client: client.keys.list(),
    "approvals": lambda client: client.approvals.list(include_decided=True),
    "secrets": lambda client: client.secrets.list(),
    "images": lambda client: client.images.list(),
    "snapshots": lambda client: client.snapshots.list(),
    "templates": lambda client: client.templates.list(),
    "datasets": lambda client: client.datasets.list(),
    "versions": lambda client: client.datasets.versions("sales"),
    "volumes": lambda client: client.volumes.list(),
}


def _fill_access(own, root):
    client = own.client
    keys = {role: client.keys.create(tenant="default", role=role, owner="ada") for role in ("agent", "viewer")}
    keys["revoked"] = client.keys.create(tenant="acme", role="admin", ttl="30d")
    client.keys.revoke(keys["revoked"].id)
    (value := root / "value").write_text("an-example-value")
    client.secrets.set("PASSWORD", from_file=value)
    client.secrets.set("BROKERED", from_file=value, host="api.example.invalid", header="Authorization: Bearer {}")
    value.unlink()
    with with_key(own, keys["agent"].key) as ada:  # a ruling is for one owner, who must not be this machine's user
        for name in ("approved", "denied", "waiting"):
            error = refusal(ada.create, ttl="3h", request_id=name, **PLAIN)
            assert error.code == ErrorCode.APPROVAL_REQUIRED, error
    waiting = {each.request_id: each.id for each in client.approvals.list()}
    client.approvals.approve(waiting["approved"], note="this once")
    client.approvals.deny(waiting["denied"], note="too long")
    return {name: key.key for name, key in keys.items()}


def _fill_sandboxes(client):
    box = client.create(
        name="kept", labels={"team": "evals"}, env={"GREETING": "héllo"}, request_id="create-1", **PLAIN
    )
    box.files.write("note.txt", "written before the stop", request_id="write-1")
    box.exec("echo once >> count; echo $GREETING; echo warning >&2; exit 3", request_id="exec-1")
    box.exec(r"printf '\377\000\376'")
    box.exec("seq 3000", max_output=1024)
    box.exec("kill -TERM $$")
    box.exec(["sleep", "60"], timeout=0.1)
    box.stop(request_id="stop-1")
    with client.create(name="deleted", task_id="nightly", **PLAIN) as box:
        box.exec(["echo", "goodbye"])
    client.create(name="cancelled", **PLAIN).cancel()


def _fill_catalog(client, root):
    layer = tar_of(Member("etc/"), Member("etc/motd", b"from the image"))
    client.images.import_(image_of([layer], host_arch(), Env=["FROM=image"]), "tiny:1")
    client.volumes.create("cache")
    (source := root / "sales").mkdir()
    (source / "sales.csv").write_text("north,1\n")
    client.datasets.create("sales", source)
    (source / "sales.csv").unlink()
    source.rmdir()
    mounts = {"datasets": ["sales:/data:write"], "volumes": ["cache:/cache"]}
    box = client.create(image="tiny:1", **mounts)
    box.files.write("/workspace/state", "from the snapshot")
    box.files.write("/data/more.csv", "south,2\n")
    box.files.write("/cache/entry", "from the volume")
    box.snapshot("prepared")
    box.delete(commit=True)
    client.templates.create("ready", snapshot="prepared", env={"FROM": "template"})
    box = client.create(name="shelved", image="tiny:1")
    box.files.write("/etc/motd", "changed before the stop")
    box.stop()


class _Interrupter(Watcher):
    def began(self, step):
        if step.name == "finish":
            raise KeyboardInterrupt


def _fill_tasks(client, root):
    (folder := root / "task").mkdir()
    (folder / "in").write_text("input\n")
    stages = [
        {"name": "announce", "run": "echo announced", "effects": "external"},
        {"name": "prepare", "run": "cat in > out"},
        {"name": "finish", "run": "echo finished >> out"},
    ]
    file = saved(folder, task(*stages, inputs=["in"], budget="10m"))
    assert run_task(file, root / "finished", client=client).outcome == "succeeded"
    try:
        run_task(file, root / "interrupted", client=client, watcher=_Interrupter())
    except KeyboardInterrupt:
        client.connect(read_report(root / "interrupted").sandboxes[-1].sandbox_id).delete()
    assert read_report(root / "interrupted").resumable


def _neutral(data, root):
    data = data.replace(os.fsencode(root), ROOT.encode())
    data = re.sub(rb'"cgroups":\["/[^]]*]', b'"cgroups":[]', data)
    data = data.replace(this_machine().encode(), MACHINE.encode()) if this_machine() else data
    for trace in (str(REPO), sys.base_prefix, "/sys/fs/cgroup", socket.gethostname()):
        assert len(trace) < 10 or trace.encode() not in data, f"it would hold {trace}"  # short ones are words
    return data


def _local(data, root):
    return data.replace(ROOT.encode(), os.fsencode(root)).replace(MACHINE.encode(), (this_machine() or "").encode())


def _pack(root, target):
    with tarfile.open(target, "w:xz") as archive:
        for path in sorted(root.rglob("*")):
            name = str(path.relative_to(root))
            if name.startswith(_LEFT_OUT) or path.is_socket():
                continue
            entry = archive.gettarinfo(path, name)
            entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
            data = _neutral(path.read_bytes(), root) if entry.isfile() else b""
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def _lines(table):
    """A line for each key, so that a diff can be read."""
    rows = (f"{json.dumps(key)}: {json.dumps(table[key], sort_keys=True)}" for key in sorted(table))
    return "{\n" + ",\n".join(rows) + "\n}\n"


def _lean(table):
    return {name: {key: fact for key, fact in facts.items() if fact} for name, facts in table.items()}


def record(root, target):
    """Uses a real home in the empty folder `root`, and writes what it holds to `target`."""
    with installation(root / "home") as own:
        own.configure(CONFIG)
        client = own.client
        keys = _fill_access(own, root)
        _fill_sandboxes(client)
        _fill_catalog(client, root)
        _fill_tasks(client, root)
        answers = {name: plain(ask(client)) for name, ask in QUESTIONS.items()}
        assert all(answers.values()), answers
        reports = {name: plain(read_report(root / name)) for name in ("finished", "interrupted")}
        document = openapi(own)
        client.stop_server()
        with closing(sqlite3.connect(Home.locate(own.home).database)) as database:
            dump = "".join(f"{line}\n" for line in database.iterdump())
        [ids] = os.listdir(own.home / "local/folders")
        facts = {
            "time": time.time(),
            "arch": host_arch(),
            "ids": ids,
            "keys": keys,
            "answers": answers,
            "reports": reports,
        }
        for name, text in {
            "store.sql": dump,
            "expected.json": json.dumps(facts, indent=1) + "\n",
            "openapi.json": json.dumps(document, indent=1) + "\n",
            "task.schema.json": json.dumps(task_schema(), indent=1) + "\n",
            "cli.json": _lines(_lean(surfaces.of_command_line(COMMAND_LINE))),
            "sdk.json": _lines(_lean(surfaces.of_python())),
        }.items():
            (target / name).write_bytes(_neutral(text.encode(), root))
        _pack(root, target / "files.tar.xz")


@contextmanager
def restored(release, root, later=60):
    """Its home and its runs in `root`, with a server whose clock says `later` seconds after the recording."""
    with tarfile.open(release / "files.tar.xz") as archive:
        for entry in archive:
            path = root / entry.name
            if entry.isdir():
                path.mkdir()
            elif entry.issym():
                path.symlink_to(entry.linkname)
                continue
            else:
                path.write_bytes(_local(archive.extractfile(entry).read(), root))
            path.chmod(entry.mode | 0o700 * entry.isdir())
    (file := Home.locate(root / "home").database).parent.mkdir(mode=0o700)
    with closing(sqlite3.connect(file)) as database:
        database.executescript(_local((release / "store.sql").read_bytes(), root).decode())
    expected = json.loads(_local((release / "expected.json").read_bytes(), root))
    shift = expected["time"] + later - time.time()
    with installation(root / "home") as own:
        with mock.patch.dict(os.environ, PYTHONPATH=str(REPO / "tests/support/clock"), TEST_CLOCK_SHIFT=str(shift)):
            own.server()
        own.root, own.expected = root, expected
        yield own


def differences(old, new, where=""):
    """Where `new` lacks something of `old`, or says something else. It may have further fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{where}.{key} is gone" for key in old if key not in new]
        return gone + [line for key in old if key in new for line in differences(old[key], new[key], f"{where}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [line for index, each in enumerate(old) for line in differences(each, new[index], f"{where}[{index}]")]
    return [] if old == new else [f"{where} was {old!r}, and is {new!r}"]
