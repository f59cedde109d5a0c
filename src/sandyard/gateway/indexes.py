"""The group `package-indexes`: where this host's own pip, npm and apt get their packages. Each tool is asked."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from sandyard.model.network import Target, parse_target

_LASTS, _PATIENCE = 300, 20

# pip prints neither its default nor the settings that hold for one command.
_ASK_PIP = """
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options, _ = create_command("install").parse_args([])
indexes = [options.index_url, *options.extra_index_urls]
files = ["https://" + PyPI.file_storage_domain] * any(PyPI.netloc in url for url in indexes)
print(json.dumps([indexes, files + options.find_links, options.trusted_hosts]))
"""


@dataclass
class Indexes:
    """`env` leads a sandbox's own tools to the same places. It holds no login."""

    targets: list[Target] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)

    def add(self, urls: list[str]) -> list[str]:
        """Returns those that are on a network, without logins and queries."""
        kept = []
        for url in urls:
            with suppress(ValueError):
                if (parts := urlsplit(url)).scheme in ("http", "https"):
                    self.targets.append(parse_target(url))
                    kept.append(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
        return kept


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "cwd": "/", "timeout": _PATIENCE}
        return str(subprocess.run(command, check=True, text=True, errors="replace", **options).stdout)  # type: ignore[call-overload]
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
        self._found, self._fresh_until, self._turn = Indexes(), 0.0, asyncio.Lock()

    async def current(self) -> Indexes:
        async with self._turn:
            if time.monotonic() > self._fresh_until:
                found = Indexes()
                await asyncio.gather(*(asyncio.to_thread(ask, found) for ask in (_pip, _npm, _apt)))
                self._found, self._fresh_until = found, time.monotonic() + _LASTS
        return self._found
