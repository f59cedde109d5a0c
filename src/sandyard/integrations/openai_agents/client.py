"""Makes, finds and deletes the sandboxes of sessions."""

from typing import Any, Literal
from uuid import uuid4

from agents.sandbox.manifest import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState
from agents.sandbox.session.manager import Instrumentation
from agents.sandbox.session.sandbox_client import BaseSandboxClient, BaseSandboxClientOptions
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from sandyard import AsyncClient, AsyncSandbox, ErrorCode, SandyardError, State

from .session import SandyardSession, SandyardSessionState


class SandyardOptions(BaseSandboxClientOptions):
    """The options of a session. `request` has the keywords of `Sandbox.create`."""

    type: Literal["sandyard"] = "sandyard"
    request: dict[str, Any] = {}
    exposed_ports: tuple[int, ...] = ()


class SandyardClient(BaseSandboxClient[SandyardOptions | None]):
    """A sandbox client that uses `client`, or else the default server. `confirm` accepts a backend's cost."""

    backend_id = "sandyard"
    supports_default_options = True

    def __init__(
        self,
        client: AsyncClient | None = None,
        *,
        confirm: bool = False,
        instrumentation: Instrumentation | None = None,
    ) -> None:
        self._sandboxes = client or AsyncSandbox
        self._confirm = confirm
        self._instrumentation = instrumentation

    async def _create(self, request: dict[str, Any], manifest: Manifest) -> AsyncSandbox:
        if manifest.mount_targets():
            message = "a manifest's mounts are not supported; put `datasets` or `volumes` in the request"
            raise SandyardError(ErrorCode.UNSUPPORTED, "manifest_mounts", message)
        return await self._sandboxes.create(confirm=self._confirm, **request)

    async def _find(self, sandbox_id: str) -> AsyncSandbox | None:
        """Reconnect, or return None if the sandbox is known to be gone. A silent server must not cause a second."""
        try:
            box = await self._sandboxes.connect(sandbox_id)
        except SandyardError as error:
            if error.code == ErrorCode.NOT_FOUND:
                return None
            raise
        if box.latest.state.final or box.latest.is_ending:
            await box.aclose()
            return None
        if box.latest.state in (State.STOPPED, State.PAUSED):
            await box.resume(confirm=self._confirm)
        await box.wait_ready()
        return box

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: SandyardOptions | None = None,
    ) -> SandboxSession:
        options, session_id = options or SandyardOptions(), uuid4()
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        snapshot = resolve_snapshot(snapshot, str(session_id))
        request = options.request
        if options.exposed_ports:
            stated = request.get("needs") or []
            request = request | {"needs": [*([stated] if isinstance(stated, str) else stated), "ports"]}
        box = await self._create(request, manifest)
        state = SandyardSessionState(
            session_id=session_id,
            snapshot=snapshot,
            manifest=manifest,
            exposed_ports=options.exposed_ports,
            sandbox_id=box.id,
            request=request,
        )
        return self._wrap_session(SandyardSession(state, box), instrumentation=self._instrumentation)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Resume in the same sandbox if it still exists, or else in a new one from the session's snapshot."""
        if not isinstance(state, SandyardSessionState):
            raise TypeError(f"this is the state of a {state.type!r} session; resume it with that client")
        state.assert_path_grants_rebound()
        found = await self._find(state.sandbox_id)
        box = found or await self._create(state.request, state.manifest)
        if not found:
            state.sandbox_id, state.workspace_root_ready = box.id, False
        session = SandyardSession(state, box, preserved=found is not None)
        return self._wrap_session(session, instrumentation=self._instrumentation)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if not isinstance(session.state, SandyardSessionState):
            raise TypeError(f"this is a {session.state.type!r} session; delete it with that client")
        await session.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, SandyardSessionState)
