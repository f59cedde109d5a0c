"""Linux sandboxes for AI agents, through one small contract."""

from importlib import import_module
from typing import TYPE_CHECKING

from sandyard.version import __version__

if TYPE_CHECKING:
    from sandyard.client._async.client import AsyncClient
    from sandyard.client._async.process import AsyncProcess
    from sandyard.client._async.sandbox import AsyncSandbox
    from sandyard.client._async.stack import AsyncStack
    from sandyard.client._sync.client import Client
    from sandyard.client._sync.process import Process
    from sandyard.client._sync.sandbox import Sandbox
    from sandyard.client._sync.stack import Stack
    from sandyard.model.code import CodeResult
    from sandyard.model.errors import CommandError, ErrorCode, FileError, SandyardError
    from sandyard.model.files import FileEntry, FileEvent, Manifest
    from sandyard.model.image import ImageInfo
    from sandyard.model.image_details import ImageDetails
    from sandyard.model.process import Chunk, ProcessInfo, ProcessResult, ProcessStatus
    from sandyard.model.sandbox import Event, SandboxInfo, State
    from sandyard.model.stack import StackInfo

__all__ = [
    "AsyncClient",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncStack",
    "Chunk",
    "Client",
    "CodeResult",
    "CommandError",
    "ErrorCode",
    "Event",
    "FileEntry",
    "FileError",
    "FileEvent",
    "ImageDetails",
    "ImageInfo",
    "Manifest",
    "Process",
    "ProcessInfo",
    "ProcessResult",
    "ProcessStatus",
    "Sandbox",
    "SandboxInfo",
    "SandyardError",
    "Stack",
    "StackInfo",
    "State",
    "__version__",
]

if not TYPE_CHECKING:
    _MODULES = (
        *(f"model.{name}" for name in ("errors", "files", "image", "process", "sandbox", "code")),
        *(f"client.{kind}.{name}" for kind in ("_sync", "_async") for name in ("client", "sandbox", "process")),
        "model.image_details",
    )
    _STACK_MODULES = "model.stack", "client._sync.stack", "client._async.stack"

    def __getattr__(name: str) -> object:
        # Loaded on first use: the server and `sandyard --help` import this package too, and need none of it.
        for module in (_STACK_MODULES if "Stack" in name else _MODULES) if name in __all__ else ():
            if found := getattr(import_module(f"sandyard.{module}"), name, None):
                return found
        raise AttributeError(f"module 'sandyard' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
