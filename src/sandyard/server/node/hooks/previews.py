"""Serves a sandbox's previews. Each listens on a port of its own, and so shares its origin with nothing."""

import asyncio
import hmac
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from sandyard.concurrency import Tasks
from sandyard.model.errors import SandyardError
from sandyard.server.control.keyring import Keyring
from sandyard.server.gateway import preview
from sandyard.server.node.hooks.base import Hook, Owner
from sandyard.server.store import previews
from sandyard.server.store.database import Database
from sandyard.server.store.previews import PreviewRecord
from sandyard.server.store.secrets_key import SecretsKey
from sandyard.streams import SocketStream, Stream, Tls

_MOST_CONNECTIONS = 256  # of one preview; more wait in its queue


@dataclass(frozen=True)
class BindAddress:
    """Where previews listen, which is beside the API if that is on TCP."""

    host: str = "127.0.0.1"
    tls: ssl.SSLContext | None = None
    name: str | None = None  # among several servers, the caller's name for the API may lead to another

    def listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        return socket.create_server((self.host, port), family=family, backlog=128, dualstack_ipv6=self.host == "::")

    def url(self, name: str | None, port: int) -> str:
        host = self.name or name or ("127.0.0.1" if self.host in ("0.0.0.0", "::") else self.host)
        return f"{'https' if self.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}/"


@dataclass
class OpenPreview:
    record: PreviewRecord
    serving: asyncio.Task[None]

    async def close(self) -> None:
        """Return once its connections have been cut."""
        if self.serving.cancel():
            await asyncio.wait([self.serving])


def _canceller() -> Callable[[], object]:
    """Return what cancels the task that is running. A second call would cancel its cleanup, so that does nothing."""
    task = asyncio.current_task()
    assert task
    return lambda: task.cancelling() or task.cancel()


class PreviewsHook(Hook):
    """A preview ends with the key that made it, and a token with the key that it was given to."""

    def __init__(
        self, owner: Owner, database: Database, key: SecretsKey, keyring: Keyring, address: BindAddress
    ) -> None:
        self._owner = owner
        self._database = database
        self._key = key
        self._keyring = keyring
        self.address = address
        self.open: dict[int, OpenPreview] = {}  # by the sandbox's port
        self.changing = asyncio.Lock()

    def on_takeover(self) -> None:
        self._owner.tasks.spawn(self.reopen(), expected=SandyardError)

    def on_release(self) -> None:
        for each in self.open.values():
            each.serving.cancel()

    async def reopen(self) -> None:
        """Open the previews that are on record, and no others. One whose port has been taken meanwhile is dropped."""
        async with self.changing:
            records = await self._database.run(previews.served_here, self._owner.id)
            for each in [*self.open.values()]:
                if each.record not in records or each.serving.cancelling():
                    await each.close()
            for record in records:
                if record.port not in self.open:
                    try:
                        self.start(record, self.address.listen(record.outer_port))
                    except OSError:
                        await self._database.run(previews.remove, record.sandbox_id, record.port)

    def token(self, record: PreviewRecord, key_id: str | None) -> str:
        """Return a key's own token for a preview. It starts with the key's ID."""
        holder = [key_id] if key_id else []
        return ".".join([*holder, self._key.derive("preview", record.id, *holder)[:20].hex()])

    async def _admit(self, record: PreviewRecord, plain: Stream) -> None:
        tls = self.address.tls

        async def watch(key_id: str | None) -> None:
            if key_id:
                await self._keyring.catch_up()
                watches.enter_context(self._keyring.while_valid(key_id, _canceller()))

        async def accepts(token: bytes) -> bool:
            key_id = token.decode("latin-1").rpartition(".")[0]
            if not hmac.compare_digest(token, self.token(record, key_id).encode("latin-1")):
                return False
            try:
                await watch(key_id)
            except SandyardError:
                return False
            return True

        async def dial() -> Stream:
            await watch(record.key_id)  # another server may have revoked it an instant ago
            try:
                connection = await self._owner.connect()
            except SandyardError as error:
                raise ConnectionError(error.message) from None
            return await connection.dial(record.port)

        with suppress(OSError, SandyardError), ExitStack() as watches:
            endpoint = preview.Endpoint(record.id, bool(tls), None if record.public else accepts)
            await preview.admit(Tls(plain, tls, None) if tls else plain, endpoint, dial)

    async def _serve(self, record: PreviewRecord, listener: socket.socket) -> None:
        calls = Tasks()
        room = asyncio.Semaphore(_MOST_CONNECTIONS)

        def end(stream: Stream, _: object) -> None:
            stream.close()
            room.release()

        async def accept() -> None:
            while await room.acquire():
                try:
                    stream = SocketStream((await asyncio.get_running_loop().sock_accept(listener))[0])
                except OSError:  # it was reset, or there are no descriptors for now
                    room.release()
                    await asyncio.sleep(0.05)
                    continue
                calls.spawn(self._admit(record, stream)).add_done_callback(partial(end, stream))

        try:
            if record.key_id:
                await self._keyring.catch_up()  # a preview that is taken over may have a key that is new here
            with self._keyring.while_valid(record.key_id, _canceller()):
                async with asyncio.timeout(record.expires_at - time.time()):
                    await accept()
        except (TimeoutError, SandyardError):
            pass
        finally:
            await calls.close()

    def start(self, record: PreviewRecord, listener: socket.socket) -> None:
        """Serve a preview on `listener`, which is closed when the preview ends."""

        def forget(_: object) -> None:
            listener.close()
            if self.open.get(record.port) is entry:
                del self.open[record.port]

        listener.setblocking(False)
        entry = self.open[record.port] = OpenPreview(record, self._owner.tasks.spawn(self._serve(record, listener)))
        entry.serving.add_done_callback(forget)
