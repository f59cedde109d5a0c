"""Previews. Each listens on a port of its own, and so shares its origin with nothing."""

import asyncio
import random
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from sqlalchemy import Connection

from sandyard.admission.applicant import denial
from sandyard.admission.identity import check_reach
from sandyard.admission.policy import Breach
from sandyard.concurrency import KeyedLock, Tasks
from sandyard.execution import tunnels
from sandyard.execution.vault import Vault
from sandyard.gateway import preview
from sandyard.lifecycle import transitions
from sandyard.lifecycle.admitting import Admission
from sandyard.lifecycle.requests import Change, new_id
from sandyard.lifecycle.router import Fleet
from sandyard.lifecycle.service import Lifecycle, require_feature
from sandyard.model.access import Caller, Permission, Role
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.files import Changed
from sandyard.model.network import Exposure, Preview
from sandyard.model.sandbox import moment
from sandyard.store import events, previews
from sandyard.store.database import Database
from sandyard.store.events import News
from sandyard.store.previews import PreviewRecord
from sandyard.store.records import SandboxRecord
from sandyard.streams import SocketStream, Stream, Tls

MOST_PORTS = 32  # of one sandbox

_MOST_CONNECTIONS = 256  # of one preview; more wait in its queue


@dataclass(frozen=True)
class Frontage:
    """Where previews listen, which is beside the API if that is on TCP."""

    host: str = "127.0.0.1"
    tls: ssl.SSLContext | None = None
    name: str | None = None  # among several servers, the caller's name for the API may lead to another

    def listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        return socket.create_server((self.host, port), family=family, backlog=128, dualstack_ipv6=self.host == "::")

    def url(self, name: str | None, port: int) -> str:
        host = self.name or name or ("127.0.0.1" if self.host in ("0.0.0.0", "::") else self.host)
        return f"http{'s' * bool(self.tls)}://{f'[{host}]' if ':' in host else host}:{port}/"


@dataclass
class _Open:
    record: PreviewRecord
    serving: asyncio.Task[None]


class Previews:
    def __init__(
        self,
        database: Database,
        lifecycle: Lifecycle,
        vault: Vault,
        frontage: Frontage,
        ports: Callable[[], range | None],
    ) -> None:
        self._database, self._lifecycle, self._vault = database, lifecycle, vault
        self._frontage, self._ports = frontage, ports
        self._tasks, self._locks = Tasks(), KeyedLock()
        self._open: dict[str, dict[int, _Open]] = {}
        database.observers.append(self._follow)

    async def load(self) -> None:
        """Opens those of this node's sandboxes, and no others. One whose port has been taken meanwhile is dropped."""
        before = [each for ports in self._open.values() for each in ports.values()]
        records = await self._database.run(previews.served_here)
        for each in (each for each in before if each.record not in records):
            each.serving.cancel()
        for record in records:
            async with self._locks(record.sandbox_id):
                if record.port not in self._open.get(record.sandbox_id, {}):
                    await self._reopen(record)

    async def _reopen(self, record: PreviewRecord) -> None:
        if await self._database.run(previews.exists, record):
            try:
                self._start(record, self._frontage.listen(record.outer_port))
            except OSError:
                await self._database.run(previews.remove, record.sandbox_id, record.port)

    def suspend(self) -> None:
        """Until the next `load`."""
        for each in (each for ports in self._open.values() for each in ports.values()):
            each.serving.cancel()

    def _follow(self, news: object) -> None:
        if isinstance(news, News) and isinstance(news.subject, SandboxRecord) and news.subject.state.final:
            for each in self._open.get(news.subject.id, {}).values():
                each.serving.cancel()

    def _token(self, record: PreviewRecord) -> str | None:
        return None if record.public else self._vault.derive("preview", record.id)[:20].hex()

    async def _dial(self, record: PreviewRecord) -> Stream:
        try:
            live = await self._lifecycle.attach(Caller(record.tenant, "", Role.VIEWER, frozenset()), record.sandbox_id)
        except SandyardError as error:
            raise ConnectionError(error.message) from None
        return await tunnels.dial(live, record.port)

    async def _admit(self, record: PreviewRecord, plain: Stream) -> None:
        tls = self._frontage.tls
        with suppress(OSError, SandyardError):
            door = preview.Door(record.id, bool(tls), self._token(record))
            await preview.admit(Tls(plain, tls, None) if tls else plain, door, partial(self._dial, record))

    async def _serve(self, record: PreviewRecord, listener: socket.socket) -> None:
        calls, room = Tasks(), asyncio.Semaphore(_MOST_CONNECTIONS)

        def end(stream: Stream, _: object) -> None:
            stream.close()
            room.release()

        try:
            async with asyncio.timeout(record.expires_at - time.time()):
                while await room.acquire():
                    try:
                        stream = SocketStream((await asyncio.get_running_loop().sock_accept(listener))[0])
                    except OSError:  # it was reset, or there are no descriptors for now
                        room.release()
                        await asyncio.sleep(0.05)
                        continue
                    call = calls.spawn(self._admit(record, stream))
                    call.add_done_callback(partial(end, stream))
        except TimeoutError:
            pass
        finally:
            await calls.close()

    def _start(self, record: PreviewRecord, listener: socket.socket) -> None:
        def forget(_: object) -> None:
            listener.close()
            if ours.get(record.port) is entry:
                del ours[record.port]
            if not ours and self._open.get(record.sandbox_id) is ours:
                del self._open[record.sandbox_id]

        listener.setblocking(False)
        ours = self._open.setdefault(record.sandbox_id, {})
        entry = ours[record.port] = _Open(record, self._tasks.spawn(self._serve(record, listener)))
        entry.serving.add_done_callback(forget)

    async def _stop(self, sandbox_id: str, port: int) -> None:
        if entry := self._open.get(sandbox_id, {}).get(port):
            entry.serving.cancel()
            await asyncio.wait([entry.serving])

    def _listen(self) -> socket.socket:
        """At random, since a browser remembers things about an origin."""
        allowed = self._ports()
        for port in random.sample(allowed, len(allowed)) if allowed else [0]:
            with suppress(OSError):
                return self._frontage.listen(port)
        message = "no port is free for another preview; close one, or widen [server] preview_ports"
        raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "preview_ports", message, retryable=True)

    def _info(self, record: PreviewRecord, caller: Caller, host: str | None, *, replayed: bool = False) -> Preview:
        may_enter, token = Permission.EXEC in caller.permissions, self._token(record)
        url = self._frontage.url(host, record.outer_port) + f"?{preview.PARAMETER}={token}" * bool(token)
        return Preview(
            sandbox_id=record.sandbox_id,
            port=record.port,
            url=url if may_enter else None,
            token=token if may_enter else None,
            public=record.public,
            expires_at=moment(record.expires_at),
            replayed=replayed,
        )

    async def expose(self, change: Change, reference: str, wanted: Exposure, fleet: Fleet, host: str | None) -> Preview:
        """It replaces an earlier one of that port, whose URL stops working."""
        intent, caller = change.intent("port expose", reference, wanted), change.caller
        admission = Admission(change, intent, record=await self._lifecycle.resolve(caller, reference))
        assert admission.record
        sandbox_id, seen = admission.record.id, admission.record

        def add(new: PreviewRecord, db: Connection) -> None:
            sandbox = transitions.load(db, sandbox_id)
            if sandbox.state.final or sandbox.state.starting:
                raise sandbox.info().unusable()
            require_feature(sandbox, "ports")
            if wanted.public and (rule := fleet.tenants[caller.tenant].no_public_previews):
                raise denial(Breach(rule, "a preview must be private"))
            previews.put(db, new)
            intent.record(db, sandbox_id, "done", result=new.id)
            kind = "public" if wanted.public else "private"
            events.add(db, sandbox, "port", f"port {wanted.port} has a {kind} preview", change.request_id)

        check_reach(caller, sandbox_id, seen.request)
        async with self._locks(sandbox_id):
            earlier, ours = await self._database.run(intent.earlier), self._open.get(sandbox_id, {})
            if earlier and wanted.port in ours and ours[wanted.port].record.id == earlier.result:
                return self._info(ours[wanted.port].record, caller, host, replayed=True)
            if earlier:
                raise SandyardError(ErrorCode.CONFLICT, "preview_ended", "this request's preview has ended since")
            if len(ours.keys() - {wanted.port}) >= MOST_PORTS:
                message = f"sandbox {sandbox_id} has {MOST_PORTS} previews, which is the limit; close one"
                raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "previews", message, retryable=True)
            with closing(self._listen()) as listener:
                where = listener.getsockname()[1], wanted.public, time.time() + wanted.ttl
                record = PreviewRecord(sandbox_id, wanted.port, new_id("pre_"), caller.tenant, *where)
                info = self._info(record, caller, host)
                await admission.run(self._database, partial(add, record))
                replaced = ours.get(wanted.port)
                self._start(record, listener.dup())
            if replaced and replaced.serving.cancel():
                await asyncio.wait([replaced.serving])
            return info

    async def search(self, caller: Caller, reference: str, host: str | None) -> list[Preview]:
        sandbox = await self._lifecycle.resolve(caller, reference)
        check_reach(caller, sandbox.id, sandbox.request)
        return [self._info(each.record, caller, host) for _, each in sorted(self._open.get(sandbox.id, {}).items())]

    async def close_port(self, change: Change, reference: str, port: int) -> Changed:
        intent, sandbox = (
            change.intent("port close", reference, port),
            await self._lifecycle.resolve(change.caller, reference),
        )

        def remove(db: Connection) -> bool:
            if intent.earlier(db):
                return True
            if is_open:
                events.add(db, transitions.load(db, sandbox.id), "port", f"port {port} is closed", change.request_id)
            previews.remove(db, sandbox.id, port)
            intent.record(db, sandbox.id, "done")
            return False

        async with self._locks(sandbox.id):
            is_open = port in self._open.get(sandbox.id, {})
            if not (replayed := await self._database.run(remove)):
                await self._stop(sandbox.id, port)
        return Changed(request_id=change.request_id, replayed=replayed)

    async def close(self) -> None:
        await self._tasks.close()
