"""Installs Harbor beside the tests. It needs Python 3.12, and other versions of the model providers' SDKs."""

import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from support.engines import TOOLS, run
from support.harness import REPO

NAMES = ("python3.12", "python3.13", "python3.14")


def _is_new_enough(python):
    check = [python, "-c", "import sys; sys.exit(sys.version_info < (3, 12))"]
    return subprocess.run(check, capture_output=True).returncode == 0


def _python():
    of_pyenv = sorted(Path.home().glob(".pyenv/versions/3.1[2-4].*/bin/python"))
    if found := next(
        filter(_is_new_enough, [sys.executable, *filter(None, map(shutil.which, NAMES)), *of_pyenv]), None
    ):
        return found
    assert shutil.which("micromamba"), "Harbor's tests need python3.12 or later on the PATH, or micromamba"
    run("micromamba", "create", "-qy", "-p", TOOLS / "python3.12", "-c", "conda-forge", "python=3.12")
    return TOOLS / "python3.12/bin/python"


def harbor_python():
    """A Python with the extra `harbor`. Sandyard itself is left to PYTHONPATH, since an install rebuilds its C."""
    pin = re.search("^harbor==.*", (REPO / "constraints.txt").read_text(), re.M)[0]
    wanted = hashlib.sha256(pin.encode() + (REPO / "pyproject.toml").read_bytes()).hexdigest()
    folder, uv = REPO / ".venv/harbor", TOOLS / "uv/bin/uv"
    TOOLS.mkdir(parents=True, exist_ok=True)
    with FileLock(TOOLS / "harbor.lock"):
        if not (folder / wanted).exists():
            if not uv.exists():
                run(sys.executable, "-m", "pip", "install", "--quiet", "--target", TOOLS / "uv", "uv")
            run(uv, "venv", "--clear", "--python", _python(), folder)
            packages = [
                "-r",
                REPO / "pyproject.toml",
                "--extra=harbor",
                "--extra=testing",
                pin,
                "pytest-asyncio",
                "psutil",
            ]
            run(uv, "pip", "install", "--python", folder, *packages)
            (folder / wanted).touch()
    return folder / "bin/python"
