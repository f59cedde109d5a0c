"""Docker Compose from conda-forge, as the judge of what a Compose file means. Its `config` needs no engine."""

import json
import shutil
import subprocess
from pathlib import Path

import filelock

from sandyard.compose.reading import read_project
from sandyard.model.errors import SandyardError

CACHE = Path(__file__).parents[2] / ".venv/engine-cache"
VERSION = "5.5.1"  # what Compose prints changes between releases


def program():
    prefix = CACHE / f"docker-compose-{VERSION}"
    with filelock.FileLock(CACHE.parent / "docker-compose.lock"):
        if not (prefix / "bin/docker-compose").exists():
            assert shutil.which("micromamba"), "micromamba is needed, to fetch docker-compose"
            create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"docker-compose={VERSION}"]
            subprocess.run(create, check=True, timeout=600)
    return prefix / "bin/docker-compose"


def theirs(compose, files=(), variables=None, *, folder=None, name=None, env_files=(), profiles=(), services=()):
    """Return Compose's config, or its message if it refuses. It has no network, so it fetches no remote include."""
    options = {
        "-f": files,
        "--env-file": env_files,
        "--profile": profiles,
        "-p": [name],
        "--project-directory": [folder],
    }
    flags = [word for flag, values in options.items() for value in values if value for word in (flag, value)]
    command = [shutil.which("unshare"), "--map-root-user", "--net", compose, *flags, "config", "--format", "json"]
    done = subprocess.run([*command, *services], env=variables or {}, capture_output=True, text=True, timeout=60)
    assert not done.stderr.startswith("unshare:"), done.stderr
    return done.stderr.strip() if done.returncode else json.loads(done.stdout.replace("$$", "$"))


def ours(files=(), variables=None, **options):
    """Return Sandyard's config without the `x-` keys of services, or its message if it refuses."""
    try:
        config = read_project(files, variables=variables or {}, **options).config
    except SandyardError as error:
        return error.message
    for name, service in config["services"].items():
        config["services"][name] = {key: value for key, value in service.items() if not key.startswith("x-")}
    return config


def differences(mine, other, path=""):
    if isinstance(mine, dict) and isinstance(other, dict):
        for key in sorted(mine.keys() | other.keys()):
            yield from differences(mine.get(key, ...), other.get(key, ...), f"{path}.{key}")
    elif mine != other or isinstance(mine, bool) != isinstance(other, bool):
        shown = ["nothing" if value is ... else json.dumps(value) for value in (mine, other)]
        yield f"{path[1:] or 'the project'}: Sandyard has {shown[0]}, and Compose has {shown[1]}"
