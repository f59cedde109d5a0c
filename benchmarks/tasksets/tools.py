"""Installs Harbor, Sandyard and a current Docker into the cache folder."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from .commands import HarnessError, run, say

REPO = Path(__file__).resolve().parents[2]
ENGINE_RIG = REPO / "tests/engines/engine"
HARBOR = "harbor==0.26.0"
NITROBOX_VERSION = "0.1.0"
# Harbor reports its use, and LiteLLM fetches a price list as it is imported.
NO_TELEMETRY = {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "DO_NOT_TRACK": "1"}


def digest_of(root: Path, files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, files)):
        digest.update(f"{file.relative_to(root)} {file.stat().st_size} ".encode() + file.read_bytes())
    return digest.hexdigest()[:16]


def _stamp(path: Path) -> Path:
    return path.with_name(f"{path.name}.made")


def is_made(path: Path, recipe: object) -> bool:
    return path.exists() and _stamp(path).exists() and _stamp(path).read_text() == str(recipe)


def cached(path: Path, recipe: object, make: Callable[[], object]) -> Path:
    """Call `make` to create `path`, unless an earlier call with the same recipe finished."""
    if not is_made(path, recipe):
        say(f"Making {path} ...")
        _stamp(path).unlink(missing_ok=True)
        run("rm", "-rf", path)
        path.parent.mkdir(parents=True, exist_ok=True)
        make()
        _stamp(path).write_text(str(recipe))
    return path


def conda_create(prefix: Path, *arguments: str) -> None:
    if not shutil.which("micromamba"):
        raise HarnessError("micromamba is not on PATH. Install it: Python and Docker's clients come from conda-forge.")
    run(
        "micromamba",
        "create",
        "-qy",
        "--always-copy",
        "-p",
        prefix,
        "--override-channels",
        "-c",
        "conda-forge",
        *arguments,
    )


class Tools:
    def __init__(self, cache: Path) -> None:
        self._folder = cache / "tools"
        self.venv = self._folder / "venv"
        self.docker_clients = self._folder / "docker-clients"
        self.docker_engine = self._folder / "docker-engine"

    def pip(self, *arguments: str | Path) -> None:
        run(self.venv / "bin/pip", "--quiet", "--disable-pip-version-check", *arguments)

    def install_harbor(self) -> None:
        """Its Python is in the cache too, since the host's may be too old, or closed to an ordinary user."""
        python = self._folder / "python"
        cached(python, "3.12", lambda: conda_create(python, "python=3.12"))

        def install() -> None:
            run(python / "bin/python", "-m", "venv", self.venv)
            self.pip("install", HARBOR)

        cached(self.venv, HARBOR, install)

    def install_sandyard(self, unused: AbstractContextManager) -> None:
        """Install a copy of the checkout, so that an edit does not change a run that is under way.

        `unused` is entered only if the copy must be replaced, and raises if another run needs it.
        """
        sources = [*REPO.glob("src/**/*"), *REPO.glob("native/**/*"), REPO / "pyproject.toml"]
        recipe = digest_of(REPO, (file for file in sources if not {"__pycache__", "_native"} & set(file.parts)))
        if not is_made(program := self.venv / "bin/sandyard", recipe):
            with unused:
                cached(program, recipe, lambda: self.pip("install", f"{REPO}[harbor]"))

    def install_nitrobox(self) -> None:
        wanted = f"nitrobox=={NITROBOX_VERSION}"
        cached(self.venv / "bin/nitrobox", wanted, lambda: self.pip("install", wanted))

    def install_docker(self) -> None:
        """Debian 12's own engine has a BuildKit from before here-documents, and is too old for today's Compose."""
        clients = ("docker-cli", "docker-compose")
        # conda-forge's buildx gives its version as 0.0.0, so Compose refuses to build with it.
        engine = ("sid", "docker.io", "containerd", "docker-buildx")
        cached(self.docker_clients, clients, lambda: conda_create(self.docker_clients, *clients))
        cached(self.docker_engine, engine, lambda: run(REPO / "tests/engines/unpack", self.docker_engine, *engine))

    def harbor(self, *arguments: str | Path) -> str:
        """Run one of Harbor's commands that needs no network, with none."""
        env = os.environ | NO_TELEMETRY | {"HOME": str(self._folder)}
        return run("unshare", "--net", self.venv / "bin/harbor", *arguments, env=env)


def install_host_packages() -> None:
    run(ENGINE_RIG, "install")
    if not shutil.which("newuidmap"):
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-qq", "--no-install-recommends", "uidmap")
