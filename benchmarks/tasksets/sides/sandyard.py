"""Sandyard's `local` backend, under a private server of root's or of an ordinary user's."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from sandyard.backends.local.thinner import SMALLEST
from sandyard.images.thin import SUFFIX

from ..commands import Command, HarnessError, disk_usage, run
from ..indexes import CONDA_FORGE
from ..relay import addresses_of
from ..standins import recipe_for
from ..tools import REPO
from .side import AS_ORDINARY_USER, TAG, USER, Side

_THINNING_SECONDS = 45  # for each archive


class Sandyard(Side):
    _ALLOW = ("package-indexes", f"{CONDA_FORGE}:443")
    harbor_options = (
        *("--env", "sandyard.integrations.harbor:SandyardEnvironment"),
        *("--environment-kwarg", f"allow={','.join(_ALLOW)}"),
    )

    @contextmanager
    def running(self, images: Mapping[str, Path]) -> Iterator[None]:
        self._state = self.home / "sandyard"
        self._kept: set[str] = set()
        self.env |= self._indexes.env | {"SANDYARD_HOME": str(self._state)}
        self.version = f"Sandyard {_revision()}"
        if self._state.exists():  # a run that was killed can leave its server up
            self._enter = ("unshare", "--net", *(AS_ORDINARY_USER if self.name == USER else ()))
            self._stop()
        with self._new_folder(), self._own_namespaces():
            self._state.mkdir(0o700)
            address = addresses_of(self._indexes)[CONDA_FORGE]
            (self._state / "config.toml").write_text(f'[network]\nhosts = {{ "{CONDA_FORGE}" = "{address}" }}\n')
            if self.name == USER:
                self._become_ordinary_user()
            try:
                for name, archive in images.items():
                    self._run("sandyard", "image", "import", archive, name)
                    if recipe_for(name).suite:  # a layer is unpacked at its first use, which Docker does in `load`
                        self._run("sandyard", "run", "--image", name, "--", "true")
                self._stand_ins = self._images()
                yield
            finally:
                self._stop()

    def _stop(self) -> None:
        try:
            self._run("sandyard", "delete", "--all", "--yes")
        finally:
            self._run("sandyard", "server", "stop")

    def build_command(self, context: Path) -> Command:
        allow = (f"--allow={entry}" for entry in self._ALLOW)
        return self.inside("sandyard", "image", "build", context, "--tag", TAG, *allow)

    def _images(self) -> set[str]:
        return {
            image["name"] for image in json.loads(self._run("sandyard", "image", "list", "-o", "json"))["data"]["items"]
        }

    def clear(self) -> None:
        self._run("sandyard", "delete", "--all", "--yes")
        for name in self._images() - self._stand_ins:
            self._run("sandyard", "image", "delete", name, "--yes")

    def _large_archives(self) -> dict[str, int]:
        sizes = {}
        for path in (self._state / "images/blobs").iterdir():
            with suppress(FileNotFoundError):
                sizes[path.name] = path.stat().st_size
        return {name: size for name, size in sizes.items() if size >= SMALLEST and not name.endswith(SUFFIX)}

    def _wait_for_thinning(self) -> None:
        """The server drops unpacked layers' archives in the background. Those that it keeps are waited for once."""
        deadline = 0.0
        waiting: set[str] = set()
        while left := self._large_archives().keys() - self._kept:
            if left != waiting:
                waiting, deadline = left, time.monotonic() + _THINNING_SECONDS
            elif time.monotonic() > deadline:
                self._kept |= left
            time.sleep(0.2)

    def store_size(self) -> int:
        """Every folder of the server's counts, but that of its database."""
        self._wait_for_thinning()
        return disk_usage(*(path for path in self._state.iterdir() if path.is_dir() and path.name != "store"))


def _revision() -> str:
    try:
        return run("git", "-C", REPO, "describe", "--always", "--dirty").strip()
    except HarnessError:
        return "of an unknown commit"
