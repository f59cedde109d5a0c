"""The group `package-indexes`: where this host's own pip, npm and apt get their packages. Each tool is asked."""

import asyncio
import json
import re
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from subprocess import DEVNULL, SubprocessError, check_output
from urllib.parse import urlsplit

from sandyard.model.network import Target, parse_target

_TTL, _TIMEOUT = 300, 20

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


class IndexFinder:
    def __init__(self) -> None:
        self._found = Indexes()
        self._fresh_until = 0.0
        self._lock = asyncio.Lock()

    async def current(self) -> Indexes:
        async with self._lock:
            if time.monotonic() > self._fresh_until:
                found = Indexes()
                await asyncio.gather(*(asyncio.to_thread(ask, found) for ask in (_pip, _npm, _apt)))
                self._found, self._fresh_until = found, time.monotonic() + _TTL
        return self._found
