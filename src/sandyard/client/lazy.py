"""The model modules, each imported when one of its names is first used.

They import pydantic, which takes several times as long as a whole `sandyard exec`. The modules that `exec` loads
use them through this one, and only for errors and warnings. An `except errors.SandyardError` clause imports nothing
until an exception reaches it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["base", "errors", "names", "process", "tree", "units", "validation"]

if TYPE_CHECKING:
    from sandyard.model import base, errors, names, process, tree, units, validation
else:

    class _LazyModule:
        def __init__(self, name: str) -> None:
            self._name = name

        def __getattr__(self, attribute: str) -> object:
            value = getattr(import_module(f"sandyard.model.{self._name}"), attribute)
            setattr(self, attribute, value)
            return value

    base, errors, names, process, tree, units, validation = map(_LazyModule, __all__)
