"""Opens a registry with the logins, and the reach into the network, of whoever asks for an image."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from sandyard.images.blobs import Source
from sandyard.images.credentials import Login, host_login, tls_context
from sandyard.images.manifests import check_digest, digest_of
from sandyard.images.mirrors import Mirrored
from sandyard.images.registry import Registry
from sandyard.images.session import Access
from sandyard.images.settings import ImageSettings, Mirror
from sandyard.model.access import DEFAULT_TENANT
from sandyard.model.errors import SandyardError
from sandyard.model.image import DOCKER_HUB, ImageError, Reference
from sandyard.server.control.catalog.public_transport import PublicTransport, check_public
from sandyard.server.gateway.settings import NetworkSettings

_ACCESS_TTL = 600  # registries limit how often a manifest may be fetched


@dataclass(frozen=True)
class Requester:
    """A tenant that asks for one image. With `as_server` it gets that image as the server's owner would: with the
    logins that `environment` leads to, from any address, and from a backend's own images."""

    tenant: str
    as_server: bool
    environment: Mapping[str, str] = field(compare=False)

    def has_servers_login(self, host: str, opened: str) -> bool:
        """Return whether the server's login is sent. A shared image gets it for the `opened` host, and no redirect."""
        return self.as_server and (self.tenant == DEFAULT_TENANT or host == opened)


def _named_hosts(settings: ImageSettings) -> Collection[str]:
    """Return the hosts that every tenant may pull from, whatever their addresses."""
    return {*settings.private_registries, *settings.insecure_registries}


class Registries:
    """Opens registries. `logins` finds a tenant's login for one."""

    def __init__(
        self,
        settings: Callable[[], tuple[ImageSettings, NetworkSettings]],
        logins: Callable[[str, str], Awaitable[Login | None]],
    ) -> None:
        self._settings, self._logins = settings, logins
        self._proven_until: dict[tuple[str, Reference, Login | None], float] = {}

    async def _login(self, who: Requester, opened: str, registry: str, repository: str) -> Login | None:
        stored = await self._logins(who.tenant, registry)
        if not who.has_servers_login(registry, opened) or (stored and who.tenant == DEFAULT_TENANT):
            return stored
        try:
            return await host_login(registry, repository, who.environment) or stored
        except ImageError:
            if not stored:
                raise
            return stored

    def _registry(self, who: Requester, name: Reference, mirror: Mirror | None = None) -> Registry:
        settings, network = self._settings()
        host = mirror.host if mirror else name.registry
        named = _named_hosts(settings)
        # A registry that the config does not name cannot lead to a host that it does.
        reachable = {host, *named} if mirror or host in named else ()
        guarded = partial(PublicTransport, reachable, proxy_resolves=network.proxy_resolves)

        def tls(target: str) -> ssl.SSLContext:
            logins = [each for each in (target, host) if who.has_servers_login(each, host)]
            return tls_context([target, host], logins, who.environment)

        access = Access(
            who.tenant,
            login=partial(self._login, who, host),
            tls=tls,
            transport=None if who.as_server else guarded,
            insecure={*settings.insecure_registries, *([host] if mirror and mirror.plain else [])},
        )
        return Registry(name, access, mirror)

    @asynccontextmanager
    async def open(self, who: Requester, name: Reference) -> AsyncIterator[Source]:
        """Open an image's registry and its mirrors. They give a tenant no way to a registry that it may not reach."""
        settings, _ = self._settings()
        mirrors = settings.mirrors.get(name.registry, [])
        if mirrors and not who.as_server and name.registry not in (DOCKER_HUB, *_named_hosts(settings)):
            await check_public(name.registry)
        source = Mirrored(name, [self._registry(who, name, mirror) for mirror in mirrors], self._registry(who, name))
        async with aclosing(source):
            yield source

    async def has_digest(self, who: Requester, name: Reference, digest: str, *, timeout: float) -> bool:
        """Return whether the registry or a mirror shows, in time, that it has this manifest. All are asked at once."""

        async def ask(mirror: Mirror | None) -> bool:
            with suppress(SandyardError, TimeoutError):
                async with asyncio.timeout(timeout), aclosing(self._registry(who, name, mirror)) as registry:
                    return digest_of(await registry.manifest(digest)) == digest
            return False

        mirrors = self._settings()[0].mirrors.get(name.registry, [])
        questions = [asyncio.create_task(ask(each)) for each in (*mirrors, None)]
        try:
            for answer in asyncio.as_completed(questions):
                if await answer:
                    return True
            return False
        finally:
            for question in questions:
                question.cancel()
            await asyncio.wait(questions)

    async def check_access(self, who: Requester, name: Reference) -> None:
        """Raise `ImageError` unless the requester could pull the image itself. This guards backends that pull with the
        owner's logins and caches. They ask the registry, so a mirror's answer would prove nothing."""
        key = (who.tenant, name, await self._logins(who.tenant, name.registry))
        now = time.monotonic()
        if self._proven_until.get(key, 0) > now:
            return
        async with aclosing(self._registry(who, name)) as registry:
            check_digest(await registry.manifest(None), name.digest)
        self._proven_until = {other: until for other, until in self._proven_until.items() if until > now}
        self._proven_until[key] = now + _ACCESS_TTL
