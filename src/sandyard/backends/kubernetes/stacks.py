"""Runs each service of a stack as a pod. `switch.py` has its networks, and a volume that is shared lies on a claim."""

from collections.abc import Awaitable, Callable, Sequence

from sandyard.backends.contained import INSTALLATION_LABEL, STACK_LABEL
from sandyard.backends.contract import Stacks
from sandyard.backends.kubernetes.api import Api
from sandyard.backends.kubernetes.pods import CLAIMS, PODS, Pods
from sandyard.model.container import Member
from sandyard.model.image import Image
from sandyard.model.plane import Folder, Instance
from sandyard.model.request import SandboxRequest

_Create = Callable[[str, SandboxRequest, Image | str | None, Member], Awaitable[Instance]]


class PodStacks(Stacks):
    def __init__(self, api: Api, pods: Pods, installation_id: str, create: _Create, *, has_storage: bool) -> None:
        self._api, self._pods, self._create, self._has_storage = api, pods, create, has_storage
        self._selector = f"{INSTALLATION_LABEL}={installation_id},{STACK_LABEL}"

    async def create_service(
        self,
        sandbox_id: str,
        request: SandboxRequest,
        image: Image | str | None,
        folders: Sequence[Folder],
        member: Member,
    ) -> Instance:
        return await self._create(sandbox_id, request, image, member)

    async def remove_stack(self, stack_id: str) -> None:
        if self._has_storage:
            await self._pods.remove(CLAIMS, stack_id)

    async def _stacks_with(self, kind: str) -> set[str]:
        found = await self._api.names("its stacks could not be listed", kind, self._selector)
        return {each["labels"][STACK_LABEL] for each in found}

    async def empty_stacks(self) -> list[str]:
        with_claims = await self._stacks_with(CLAIMS) if self._has_storage else set()
        return sorted(with_claims and with_claims - await self._stacks_with(PODS))
