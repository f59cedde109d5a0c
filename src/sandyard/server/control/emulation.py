"""Falls back on another architecture, where a backend can emulate one."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from sandyard.backends.contract import BackendError, Driver
from sandyard.model.capabilities import Capabilities
from sandyard.model.image import ImageError

_T = TypeVar("_T")
# The causes of a failed pull that show that there is a native build, so that no other may take its place.
NATIVE_BUILD_FAILED = "corrupt", "no_room"

OTHER_ARCH = {"aarch64": "x86_64", "x86_64": "aarch64"}


async def can_emulate(driver: Driver | None, arch: str | None) -> bool:
    """Return whether a backend emulates `arch`. One that cannot be asked counts as having no emulator."""
    with suppress(BackendError):
        if arch and driver and driver.emulation:
            return await driver.emulation.emulates(arch)
    return False


async def emulating(driver: Driver, capabilities: Capabilities, arch: str | None) -> Capabilities:
    """Return a backend's capabilities for a request that needs `arch`."""
    if arch == capabilities.arch or capabilities.problem or not await can_emulate(driver, arch):
        return capabilities
    return capabilities.model_copy(update={"arch": arch})


async def native_or_emulated(driver: Driver | None, arch: str, get: Callable[[str], Awaitable[_T]]) -> _T:
    """Get an image for `arch`. If it has no build for that, get the one that the backend can emulate."""
    try:
        return await get(arch)
    except ImageError as error:
        if error.cause != "wrong_architecture" or arch not in OTHER_ARCH or not (driver and driver.emulation):
            raise
        refusal, other = error, OTHER_ARCH[arch]
    try:
        if await driver.emulation.emulates(other):
            return await get(other)
        refusal.message += f"; {driver.emulation.no_emulator(other)}"
    except BackendError as error:
        refusal.message += f"; its backend may have an emulator, but {error}"
    except ImageError as error:
        if error.cause != "wrong_architecture":
            raise
    raise refusal
