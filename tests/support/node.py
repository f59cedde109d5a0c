"""Node.js and npm packages for the tests, installed once for each list of packages."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import filelock

from support.engines import run

TOOLS = Path(os.environ.get("TEST_SCRATCH", "/var/tmp"), "sandyard-test-tools")


def _is_recent(node):
    return node and int(subprocess.check_output([node, "-p", "parseInt(process.versions.node)"])) >= 22


def node_path():
    """A PATH with Node 22 or later."""
    if _is_recent(shutil.which("node")):
        return os.environ["PATH"]
    TOOLS.mkdir(exist_ok=True)
    with filelock.FileLock(TOOLS / "node.lock"):
        if not (TOOLS / "node/bin/npm").exists():
            run("micromamba", "create", "-qy", "-p", TOOLS / "node", "-c", "conda-forge", "nodejs=22")
    return f"{TOOLS / 'node/bin'}:{os.environ['PATH']}"


def packages_of(manifest):
    """A folder whose node_modules has what that package.json lists."""
    folder, path = TOOLS / f"npm-{hashlib.sha256(manifest.read_bytes()).hexdigest()[:12]}", node_path()
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not (folder / "installed").exists():
            shutil.copy(manifest, folder / "package.json")
            run("env", f"PATH={path}", "npm", "install", "--no-audit", "--no-fund", "--no-package-lock", cwd=folder)
            (folder / "installed").touch()
    return folder
