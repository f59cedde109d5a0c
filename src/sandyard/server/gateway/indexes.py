"""The group `package-indexes`: where this host's own pip, npm and apt get their packages. Each tool is asked."""

import asyncio
import json
import math
import re
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from subprocess import DEVNULL, SubprocessError, check_output
from urllib.parse import urlsplit

from sandyard.concurrency import Tasks
from sandyard.model.network import Target, parse_target

_FRESH_FOR, _USABLE_FOR, _TIMEOUT = 300, 3600, 20

# pip prints neither its default nor the settings that hold for one command.
_ASK_PIP = """
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options, _ = create_command("install").parse_args([])
indexes = [options.index_url, *options.extra_index_urls]
files = ["https://" + PyPI.file_storage_domain] if any(PyPI.netloc in url for url in indexes) else []
print(json.dumps([indexes, files + options.find_links, options.trusted_hosts]))
"""


@dataclass
class Indexes:
    """The host's package indexes. `env` leads a sandbox's tools to the same ones, and holds no login."""

    targets: list[Target] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)

    def add(self, urls: list[str]) -> list[str]:
        """Add the URLs that are on a network, and return them without logins and queries."""
        kept = []
        for url in urls:
            with suppress(ValueError):
                if (parts := urlsplit(url)).scheme in ("http", "https"):
                    self.targets.append(parse_target(url))
                    kept.append(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
        return kept


def _output(*command: str) -> str:
    with suppress(OSError, SubprocessError):
        return check_output(command, stdin=DEVNULL, stderr=DEVNULL, cwd="/", timeout=_TIMEOUT, errors="replace")
    return ""


def _pip(found: Indexes) -> None:
    pythons = sys.executable, getattr(sys, "_base_executable", None), shutil.which("python3")
    with suppress(ValueError):
        said = next(filter(None, (_output(python, "-c", _ASK_PIP) for python in pythons if python)), "")
        (first, *others), files, trusted = json.loads(said)
        found.add(files)
        settings = {"INDEX_URL": found.add([first]), "EXTRA_INDEX_URL": found.add(others), "TRUSTED_HOST": trusted}
        found.env |= {f"PIP_{name}": " ".join(values) for name, values in settings.items() if values}


def _npm(found: Indexes) -> None:
    listed = _output("npm", "config", "list", "--long", "--no-update-notifier")  # it leaves tokens out
    for scope, url in re.findall(r'^(@[\w.-]+:)?registry = "(.*)"', listed, re.M):
        for plain in found.add([url]):
            found.env[f"npm_config_{scope}registry"] = plain


def _apt(found: Indexes) -> None:
    listed = _output("apt-get", "update", "--print-uris", "-o", "Debug::NoLocking=1")
    found.add([*{url.split("/dists/")[0] for url in re.findall(r"^'(\S+)'", listed, re.M)}])


async def find_indexes() -> Indexes:
    found = Indexes()
    await asyncio.gather(*(asyncio.to_thread(ask, found) for ask in (_pip, _npm, _apt)))
    return found


class IndexFinder:
    """Asking takes seconds, so a caller gets a recent answer at once, while a new one is fetched for the next."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._found, self._found_at = Indexes(), -math.inf
        self._asking: asyncio.Task[None] | None = None

    async def _ask(self) -> None:
        self._found = await find_indexes()
        self._found_at = time.monotonic()

    async def current(self) -> Indexes:
        if (age := time.monotonic() - self._found_at) > _FRESH_FOR:
            if not self._asking or self._asking.done():
                self._asking = self._tasks.spawn(self._ask())
            if age > _USABLE_FOR:
                await asyncio.shield(self._asking)
        return self._found
