"""A stand-in for Boat, written from boat-sdk's documentation. Each machine is a real `local` sandbox.

Every request and every answer must pass through the SDK's own model unchanged; `complaints` has those that did not.
"""

import base64
import json
import re
import secrets
import signal
import threading
import time
import traceback
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

from boat_sdk import models

from sandyard import SandyardError
from support.spoiler import Handler, Server

KEY = "boat_stand_in_" + "k" * 20
PAGE = 2
DOLLARS_A_SECOND = 2 / 100
_USER = {"user": "1000:1000"}
_AS_USER = _USER | {"cwd": "/home/user", "env": {"HOME": "/home/user"}}
_MOST_FILE = 5 << 20
_ROUTES = []


class Refusal(Exception):
    def __init__(self, status, code, **more):
        self.status, self.code, self.more = status, code, more


def route(method, path, takes=None, status=200):
    def note(function):
        _ROUTES.append((method, re.compile("/api/v1" + path.replace("*", r"([\w-]+)")), takes, status, function))
        return function

    return note


def _when(moment=None):
    return datetime.fromtimestamp(moment or time.time(), UTC)


def _made(model, **fields):
    assert fields.keys() <= {each.alias or name for name, each in model.model_fields.items()}, fields
    return model(**fields)


def _ok(model, kind, **fields):
    return _made(model, ok=True, type=kind, **fields)


def _page(items, query):
    start = int(query.get("cursor", ["0"])[0])
    return items[start : start + PAGE], str(start + PAGE) if start + PAGE < len(items) else None


@dataclass
class Machine:
    id: str
    asked: models.CreateSandboxRequest
    name: str
    deadline: float | None
    box: object = None
    stopped_at: float | None = None
    error: str | None = None
    deleted: bool = False
    data_expired: bool = False
    is_broken: bool = False  # its machine failed, so its state is `error` until it is resumed
    stop_status: str | None = None
    is_restoring: bool = False  # it says that it is ready before it has all its files
    has_secrets: bool = False
    access: str = "owner"
    boots: list = field(default_factory=lambda: [[time.time(), None]])  # the start and the end of each
    commands: list = field(default_factory=list)  # the detached ones, each with its text
    lock: object = field(default_factory=threading.RLock)

    @property
    def has_disk(self):
        return self.asked.snapshots and not (self.deleted or self.data_expired)

    @property
    def dollars(self):
        return round(sum((end or time.time()) - start for start, end in self.boots) * DOLLARS_A_SECOND, 6)

    def stop(self, error=None):
        with self.lock:
            if not self.stopped_at:
                self.stopped_at = self.boots[-1][1] = time.time()
                self.error, self.stop_status = error, self.stop_status and "completed"
                self.box.stop() if self.has_disk else self.box.delete()

    def resume(self, seconds):
        with self.lock:
            self.box.resume("1h")
            self.boots.append([time.time(), None])
            self.deadline, self.stopped_at, self.error = seconds and time.time() + seconds, None, None
            self.is_broken = False

    def delete(self):
        with self.lock:
            if not self.deleted:
                self.deleted = True
                self.stop()
                self.box.delete()

    @property
    def state(self):
        if self.stopped_at:
            return "error" if self.is_broken else "archived"
        return "archiving" if self.stop_status == "pending" else "idle"

    def model(self, state=None):
        times = {"requestedAt": None, "lastAttemptAt": None, "endedAt": None}
        why = "the snapshot failed" if self.stop_status == "failing" else None
        stop = self.stop_status and _made(models.StopOperation, id="s", status=self.stop_status, error=why, **times)
        return _made(
            models.Sandbox,
            id=self.id,
            name=self.name,
            state=state or self.state,
            error=self.error,
            labels=self.asked.labels,
            vcpu=4,
            memoryGB=8,
            stoppedAt=self.stopped_at and _when(self.stopped_at),
            archiveAfter=None if self.stopped_at else self.deadline and _when(self.deadline),
            dataExpiredAt=_when() if self.data_expired else None,
            desktopAvailable=False,
            snapshots=self.asked.snapshots,
            snapshotAvailable=bool(self.has_disk and (self.stopped_at or len(self.boots) > 1)),
            monitoring=self.asked.monitoring,
            hydrated=not self.is_restoring,
            access=self.access,
            stop=stop,
        )

    def record(self, number):
        text, process = self.commands[number - 1]
        info = process.info()
        return _made(
            models.CommandRecord,
            commandId=f"cmd_{number}",
            sandboxId=self.id,
            command=text,
            mode="detached",
            processId=number,
            status={"signalled": "killed", "cancelled": "lost"}.get(info.status, info.status.value),
            exitCode=info.exit_code,
            signal=info.signal and signal.Signals(info.signal).name,
            stdoutBytes=0,
            stderrBytes=0,
            outputTruncated=False,
            startedAt=info.started_at,
            finishedAt=info.ended_at,
        )


@dataclass
class Saved:
    name: str
    source: str
    snapshot: object
    wallet: str | None
    status: str = "saving"

    def model(self):
        fields = {"name": self.name, "status": self.status, "sourceSandboxId": self.source, "createdAt": _when()}
        return _made(models.SavedSnapshot, error="the capture failed" if self.status == "failed" else None, **fields)


class StandIn(Server):
    def __init__(self, client):
        super().__init__(_Handler)
        self.client = client
        self.machines, self.keys, self.operations, self.complaints = {}, {}, {}, []
        self.lock = threading.Lock()
        self.deletions_blocked = self.history_empty = self.agent_restarted = False
        self.saves_fail = self.restores_stuck = self.zero_retention = self.snapshots_off = self.monitoring_off = False
        self.gift_limit = self.deletion_stage = None
        self.saved, self._snapshots = {}, []  # a local sandbox holds on to its snapshot, so they all stay

    def service_actions(self):
        for machine in list(self.machines.values()):
            with machine.lock:
                if machine.deadline and time.time() > machine.deadline:
                    machine.stop()

    def __exit__(self, *_):
        super().__exit__()
        for machine in self.machines.values():
            machine.delete()
        for snapshot in self._snapshots:
            self.client.snapshots.delete(snapshot.id)
        assert not self.complaints, self.complaints[0]

    def _boot(self, asked, snapshot=None):
        name = "bx_" + "".join(secrets.choice("23456789abcdefghjkmnpqrstuvwxyz") for _ in range(8))
        box = self.client.create(ttl="1h", snapshot=snapshot and snapshot.id)
        if not snapshot:
            box.exec(["install", "-d", "-o", "1000", "-g", "1000", "/home/user"], check=True)
        deadline = asked.ttl_seconds and time.time() + asked.ttl_seconds
        made = Machine(
            name, asked, asked.name, deadline, box, is_restoring=bool(snapshot), has_secrets=not asked.no_env
        )
        self.machines[name] = made
        return made

    def foreign(self, **asked):
        """A machine that the account's owner made."""
        return self._boot(_made(models.CreateSandboxRequest, **{"name": "mine", "labels": {"team": "a"}} | asked))

    def machine_of(self, box):
        [machine] = (each for each in self.machines.values() if box.id in each.asked.labels.values())
        return machine

    def listed(self, name):
        if name not in self.machines or self.machines[name].deleted:
            raise Refusal(404, "not_found")
        return self.machines[name]

    def running(self, name):
        if (machine := self.listed(name)).stopped_at:
            raise Refusal(409, "sandbox_not_ready", retryable=False, state=machine.state)
        return machine

    @route("POST", "/sandboxes", models.CreateSandboxRequest, 202)
    def create(self, call):
        asked, key = call.body, call.headers["Idempotency-Key"] or secrets.token_hex()
        assert asked.no_env is True, "it would get the account's secrets"
        if asked.snapshots and self.snapshots_off:
            raise Refusal(409, "snapshots_off_for_account")
        if asked.monitoring and self.monitoring_off:
            raise Refusal(409, "monitoring_off_for_account")
        if "environment" in call.sent:  # this account has none named `base`, which the SDK sends unless told not to
            raise Refusal(400, "unknown_environment")
        with self.lock:
            if key not in self.keys:
                if (saved := asked.var_from and self._saved(asked.var_from)) and saved.status != "ready":
                    raise Refusal(409, "snapshot_not_ready")
                self.keys[key] = self._boot(asked, saved and saved.snapshot)
        if (machine := self.keys[key]).asked != asked:
            raise Refusal(409, "idempotency_key_reused")
        fields = {"status": "provisioning", "ttlSeconds": asked.ttl_seconds, "sandbox": machine.model("provisioning")}
        return _ok(models.CreateSandboxResponse, "sandbox.created", **fields)

    @route("GET", "/sandboxes")
    def sandboxes(self, call):
        wanted = {tuple(label.split("=", 1)) for label in call.query.get("label", [])}
        found = [each for each in [*self.machines.values()] if not each.deleted and wanted <= each.asked.labels.items()]
        found, cursor = _page(found, call.query)
        page = _made(models.PageInfo, nextCursor=cursor, hasMore=bool(cursor), limit=PAGE)
        return _ok(models.SandboxListResponse, "sandbox.list", sandboxes=[m.model() for m in found], pageInfo=page)

    @route("GET", "/sandboxes/*")
    def get(self, call, name):
        """What Boat does in the background ends only after it has been seen under way."""
        with (machine := self.listed(name)).lock:
            answer = _ok(models.SandboxInfoResponse, "sandbox.info", sandbox=machine.model())
            machine.is_restoring &= self.restores_stuck
            if machine.stop_status in ("pending", "failing"):
                machine.stop_status = "failing"
                if not self.saves_fail:
                    machine.stop()
        return answer

    @route("PATCH", "/sandboxes/*", models.UpdateSandboxRequest)
    def update(self, call, name):
        machine, notice = self.running(name), None
        machine.name = (call.body.name or machine.name)[:120]
        if "ttlSeconds" in call.sent:
            assert call.body.ttl_seconds, "nothing would ever stop it"
            seconds = min(call.body.ttl_seconds, self.gift_limit or 1e9)
            machine.deadline = time.time() + seconds
            notice = "a gifted account has a cap" if seconds < call.body.ttl_seconds else None
        return _ok(models.SandboxInfoResponse, "sandbox.info", sandbox=machine.model(), giftLimitNotice=notice)

    @route("POST", "/sandboxes/*/stop", models.StopRequest, 202)
    def stop(self, call, name):
        assert not call.body.force, "it could lose files"
        if (machine := self.running(name)).stop_status != "failing":
            machine.stop_status = "pending"
        return _ok(models.SandboxActionResponse, "sandbox.stopping", id=name, status="archiving")

    @route("POST", "/sandboxes/*/resume", models.ResumeRequest, 202)
    def resume(self, call, name):
        assert call.body.ttl_seconds, "it would get the length of its last ttl, or never stop"
        with (machine := self.listed(name)).lock:
            if not machine.stopped_at:
                raise Refusal(409, "sandbox_not_stopped")
            if not machine.has_disk:
                raise Refusal(409, "snapshot_data_expired")
            machine.resume(call.body.ttl_seconds)
            machine.is_restoring, machine.has_secrets = True, not call.body.no_env
        return _ok(models.SandboxActionResponse, "sandbox.resuming", id=name, status="provisioning")

    @route("GET", "/account/data-retention")
    def retention(self, call):
        policy = {"enabled": self.zero_retention, "enabledAt": None, "snapshotsOff": self.snapshots_off}
        policy["monitoringOff"] = self.monitoring_off
        return _ok(models.DataRetentionPolicyResponse, "data_retention.info", **policy)

    def _saved(self, name):
        if name not in self.saved:
            raise Refusal(404, "snapshot_not_found")
        return self.saved[name]

    @route("POST", "/saved-snapshots", models.SavedSnapshotSaveRequest, 202)
    def save(self, call):
        machine, name = self.listed(call.body.sandbox_id), call.body.name
        if not machine.has_disk or name in self.saved:
            raise Refusal(409, "save_in_progress" if machine.has_disk else "snapshots_off")
        saved = self.saved[name] = Saved(name, machine.id, machine.box.snapshot(), call.headers["X-Boat-Org"])
        self._snapshots.append(saved.snapshot)
        return _ok(models.SavedSnapshotSavingResponse, "snapshot.saved.saving", status="saving", snapshot=saved.model())

    @route("GET", "/saved-snapshots/*")
    def get_saved(self, call, name):
        model = (saved := self._saved(name)).model()
        if saved.status == "saving":
            saved.status = "failed" if self.saves_fail else "ready"
        return _ok(models.SavedSnapshotInfoResponse, "snapshot.saved.info", snapshot=model)

    @route("DELETE", "/saved-snapshots/*")
    def delete_saved(self, call, name):
        assert self._saved(name).status != "saving", "the SDK does not say what becomes of it"
        del self.saved[name]
        return _ok(models.SavedSnapshotDeletedResponse, "snapshot.saved.deleted", name=name, status="deleted")

    def _operation(self, number, kind, status):
        fields = {"id": number, "kind": "sandbox", "targetId": self.operations[number].id, "reason": "explicit"}
        times = {"requestedAt": _when(), "completedAt": _when() if status == "completed" else None}
        operation = _made(
            models.DeletionOperation, status=status, stage=self.deletion_stage, attemptCount=1, **fields, **times
        )
        return _ok(models.DeletionOperationResponse, kind, operation=operation)

    @route("DELETE", "/sandboxes/*", status=202)
    def delete(self, call, name):
        machine = self.listed(name)
        if call.headers["X-Ascii-Confirm-Delete"] != name:
            raise Refusal(409, "confirmation_required")
        machine.delete()
        self.operations[number := f"bdop_{secrets.token_hex(16)}"] = machine
        return self._operation(number, "sandbox.deleting", "pending")

    @route("GET", "/deletion-operations/*")
    def deletion(self, call, number):
        return self._operation(number, "deletion.operation", "blocked" if self.deletions_blocked else "completed")

    @route("GET", "/sandboxes/*/usage")
    def usage(self, call, name):
        size = {"sandboxId": name, "sandboxType": "large", "billingMultiplier": 2, "since": _when(), "until": _when()}
        dollars = self.machines[name].dollars
        cost = {"seconds": round(dollars * 100), "dollars": dollars, "secondsPerDollar": 100}
        running = not self.machines[name].stopped_at
        return _ok(models.SandboxUsageResponse, "sandbox.usage", running=running, **size, **cost)

    @route("POST", "/sandboxes/*/commands", models.CommandRequest)
    def command(self, call, name):
        machine, text = self.running(name), call.body.command
        if call.body.detached:
            process = machine.box.spawn(text, stdin=b"", **_AS_USER)
            with self.lock:
                machine.commands.append((text, process))
                number = len(machine.commands)
            fields = {"success": True, "processId": number, "pid": number, "command": text, "startedAt": _when()}
            return _ok(models.CommandStartedResponse, "command.started", **fields)
        done = machine.box.exec(text, timeout=call.body.timeout_seconds, max_output="8M", **_AS_USER)
        ending = {"success": done.ok, "exitCode": done.exit_code, "timedOut": done.status == "timed_out"}
        output = {"stdout": done.stdout, "stderr": done.stderr, "stdoutTruncated": done.truncated}
        return _ok(models.CommandResponse, "command.finished", **ending, **output)

    def _record(self, machine, number):
        record = machine.record(number)
        return record.model_copy(update={"status": "lost", "exit_code": None}) if self.agent_restarted else record

    @route("GET", "/sandboxes/*/commands/*")
    def status(self, call, name, number):
        record = self._record(self.running(name), int(number))
        status = {"killed": "exited"}.get(record.status, record.status)
        state = {"status": status, "running": status == "running", "success": record.exit_code == 0}
        # For a process that it has forgotten, Boat's exit code is a guess.
        ending = {"exitCode": 0 if status == "lost" else record.exit_code, "signal": record.signal}
        output = {"stdout": "", "stderr": "", "finishedAt": record.finished_at}
        return _ok(models.CommandStatusResponse, "command.status", processId=int(number), **state, **ending, **output)

    @route("GET", "/sandboxes/*/command-history")
    def history(self, call, name):
        machine, wanted = self.listed(name), call.query["q"][0].lower()
        numbers = [number for number, (text, _) in enumerate(machine.commands, 1) if wanted in text.lower()]
        numbers, cursor = _page([] if self.history_empty else numbers[::-1], call.query)
        records = [self._record(machine, number) for number in numbers]
        return _ok(models.CommandListResponse, "command.list", commands=records, nextCursor=cursor)

    def _files(self, name, path, size=0):
        if not path.startswith(("/home/user/", "/tmp/")) or size > _MOST_FILE:
            raise Refusal(400, "invalid_path")
        return self.running(name).box.files

    @route("PUT", "/sandboxes/*/files", models.FileWriteRequest)
    def write(self, call, name):
        path, data = call.body.path, base64.b64decode(call.body.content, validate=True)
        self._files(name, path, len(data)).write(path, data, **_USER)
        return _ok(models.FileWriteResponse, "file.written", success=True, path=path, encoding="base64", size=len(data))

    @route("GET", "/sandboxes/*/files")
    def read(self, call, name):
        [path], [encoding] = call.query["path"], call.query["encoding"]
        data = self._files(name, path).read(path, **_USER)
        self._files(name, path, len(data))
        content = {"encoding": encoding, "size": len(data), "content": base64.b64encode(data).decode()}
        return _ok(models.FileReadResponse, "file.read", success=True, path=path, **content)

    @route("DELETE", "/sandboxes/*/files")
    def remove(self, call, name):
        [path] = call.query["path"]
        self._files(name, path).remove(path, **_USER)
        return _ok(models.FileDeleteResponse, "file.deleted", success=True, path=path)


class _Handler(Handler):
    def _result(self, body):
        if self.headers["Authorization"] != f"Bearer {KEY}":
            raise Refusal(401, "unauthorized")
        url = urlsplit(self.path)
        for method, path, takes, status, function in _ROUTES:
            if method == self.command and (found := path.fullmatch(url.path)):
                sent = self.sent = takes and json.loads(body or "{}")
                self.query, self.body = parse_qs(url.query), takes and takes.from_dict(sent)
                assert not takes or sent.items() <= self.body.to_dict().items(), body
                try:
                    return status, function(self.server, self, *found.groups()).to_dict()
                except SandyardError:
                    self.server.running(found[1])  # it ended meanwhile
                    raise
        raise AssertionError(f"there is no route {self.command} {url.path}")

    def answer(self, body):
        try:
            status, result = self._result(body)
        except Refusal as refusal:
            said = {"status": (status := refusal.status), "code": refusal.code, "message": refusal.code}
            more = {
                "ok": False,
                "type": "error",
                "requestId": "req_1",
                "error": _made(models.ErrorEnvelopeError, **said),
            }
            result = _made(models.ErrorEnvelope, **said, **more).to_dict() | refusal.more
        except Exception:
            self.server.complaints.append(traceback.format_exc())
            status, result = 500, {}
        self.send(status, json.dumps(result, default=datetime.isoformat).encode())
