"""Stand-ins for the tasks' base images, made from Debian and conda-forge so that no registry is needed."""

import gzip
import hashlib
import io
import json
import os
import platform
import re
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .commands import run
from .indexes import PackageIndexes, debian_sources
from .tools import Tools, cached, conda_create

# Raise this when a change below changes an image. Results from the older images are then measured again.
REVISION = 1
UV = "0.7.13"  # what the tasks' test scripts try to download
_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SLIM = ("netbase", "tzdata")
_BUILDPACK = (
    *_SLIM,
    "build-essential",
    "curl",
    "git",
    "gnupg",
    "libffi-dev",
    "libssl-dev",
    "pkg-config",
    "procps",
    "wget",
)
_TERMINAL = (*_SLIM, "asciinema", "procps", "tmux")


@dataclass(frozen=True)
class Recipe:
    suite: str = ""  # of Debian; with none, the image holds only uv
    packages: tuple[str, ...] = ()
    python: str = ""
    uv: str = UV
    workdir: str = ""
    ubuntu_user: bool = False


def recipe_for(name: str) -> Recipe | None:
    """A name with a digest has no stand-in, since no other image can have that digest."""
    if re.fullmatch(r"ghcr\.io/laude-institute/t-bench/ubuntu-24-04:\w+", name):
        return Recipe("bookworm", _TERMINAL, workdir="/app", ubuntu_user=True)
    if re.fullmatch(r"ghcr\.io/laude-institute/t-bench/python-3-13:\w+", name):
        return Recipe("bookworm", _TERMINAL, python="3.13", workdir="/app")
    if found := re.fullmatch(r"python:(3\.\d+(?:\.\d+)?)(-slim)?(-bookworm)?", name):
        return Recipe("bookworm", _SLIM if found[2] else _BUILDPACK, python=found[1])
    # These two have no Python of their own, so uv would download one from GitHub.
    if re.fullmatch(r"ubuntu:2[24]\.04", name):
        return Recipe("bookworm", (*_SLIM, "procps", "python3"), ubuntu_user=name == "ubuntu:24.04")
    if found := re.fullmatch(r"debian:(?:(12|bookworm)|13|trixie)(?:\.\d+)?(?:-slim)?", name):
        return Recipe("bookworm" if found[1] else "trixie", (*_SLIM, "python3"))
    if found := re.fullmatch(r"ghcr\.io/astral-sh/uv:(?:(\d+\.\d+\.\d+)|latest)", name):
        return Recipe(uv=found[1] or UV)
    return None


def _write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def _debian(root: Path, suite: str, packages: tuple[str, ...], ubuntu_user: bool) -> None:
    """The host's own certificate authorities are added, since its indexes may need them."""
    sources = debian_sources().replace("bookworm", suite)
    _write(listed := root.with_name("debian.sources"), sources)
    run(
        *(
            "unshare",
            "--mount",
            "mmdebstrap",
            "--quiet",
            "--variant=minbase",
            f"--include=ca-certificates,{','.join(packages)}",
        ),
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale")),
        '--customize-hook=cp -r /usr/local/share/ca-certificates "$1/usr/local/share"',
        '--customize-hook=chroot "$1" update-ca-certificates',
        *(['--customize-hook=chroot "$1" useradd -m -u 1000 -s /bin/bash ubuntu'] if ubuntu_user else []),
        *(suite, root, listed),
    )
    run("find", root / "dev", root / "etc/apt/sources.list.d", "-mindepth", "1", "-delete")
    _write(root / "etc/apt/sources.list.d/debian.sources", sources)
    # As in the official images: apt keeps no packages, and starts no services.
    _write(root / "etc/apt/apt.conf.d/docker-clean", 'DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb"; };\n'
           'Dir::Cache::pkgcache "";\nDir::Cache::srcpkgcache "";\nAcquire::Languages "none";\n'
           'Acquire::GzipIndexes "true";\n')  # fmt: skip
    _write(root / "etc/dpkg/dpkg.cfg.d/docker-apt-speedup", "force-unsafe-io\n")
    _write(root / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", 0o755)
    for name in ("hostname", "resolv.conf"):
        _write(root / "etc" / name, "")


def _python(root: Path, version: str) -> None:
    """Python lies in /usr/local, as in the official images.

    The libraries that conda-forge brings stay in /opt/python, where they hide none of Debian's. So do the extension
    modules, which find them by a relative path.
    """
    conda, local, name = root / "opt/python", root / "usr/local", "python" + ".".join(version.split(".")[:2])
    conda_create(conda, "--relocate-prefix", "/opt/python", f"python={version}", "pip")
    for part in (f"bin/{name}", f"lib/{name}", f"include/{name}"):
        (local / part).parent.mkdir(parents=True, exist_ok=True)
        (conda / part).rename(local / part)
    (conda / "lib" / name).mkdir()
    (local / "lib" / name / "lib-dynload").rename(conda / "lib" / name / "lib-dynload")
    (local / "lib" / name / "lib-dynload").symlink_to(f"/opt/python/lib/{name}/lib-dynload")
    (conda / "include" / name).symlink_to(f"/usr/local/include/{name}")
    (conda / "bin" / name).symlink_to(f"/usr/local/bin/{name}")
    for link in ("python", "python3"):
        (local / "bin" / link).symlink_to(name)
    script = f"#!/usr/local/bin/{name}\nimport sys\nfrom pip._internal.cli.main import main\nsys.exit(main())\n"
    for link in ("pip", "pip3"):
        _write(local / "bin" / link, script, 0o755)
    for unused in ("conda-meta", "share/man", "share/doc", "man"):
        shutil.rmtree(conda / unused, ignore_errors=True)


class StandIns:
    def __init__(self, cache: Path, tools: Tools, indexes: PackageIndexes) -> None:
        self._folder, self._tools, self._indexes = cache / "images", tools, indexes

    def archive(self, name: str) -> Path:
        """Return an archive of the stand-in for `name`, with compressed layers as a registry would serve them."""
        recipe = recipe_for(name)
        assert recipe, name
        path = self._folder / (re.sub(r"[^\w.-]", "_", name) + ".tar")
        return cached(path, (REVISION, recipe, self._indexes.env), lambda: self._assemble(name, recipe, path))

    def _uv(self, root: Path, version: str, alone: bool) -> None:
        """The tests' download of uv fails here. They go on if they find what its installer would have left."""
        self._tools.pip("install", "--no-deps", "--target", wheel := root.with_name("wheel"), f"uv=={version}")
        folder = root if alone else root / "usr/local/bin"
        folder.mkdir(parents=True, exist_ok=True)
        for program in ("uv", "uvx"):
            shutil.copy(wheel / "bin" / program, folder)
        for home in () if alone else ("root", "etc/skel"):
            _write(root / home / ".local/bin/env", 'export PATH="$HOME/.local/bin:$PATH"\n')
            for program in ("uv", "uvx"):
                (root / home / ".local/bin" / program).symlink_to(f"/usr/local/bin/{program}")
            (root / "root").chmod(0o700)

    def _layer(self, fill, *arguments: object) -> Path:
        """Return the layer that `fill(root, *arguments)` makes. Images that ask for the same one share it."""
        key = hashlib.sha256(repr(arguments).encode()).hexdigest()[:12]
        path = self._folder / "layers" / f"{fill.__name__.strip('_')}-{key}.tar.gz"

        def make() -> None:
            with tempfile.TemporaryDirectory(dir=self._folder) as work:
                (root := Path(work, "root")).mkdir()
                fill(root, *arguments)
                run("tar", "--numeric-owner", "--xattrs", "-czf", path, "-C", root, *sorted(os.listdir(root)))

        return cached(path, REVISION, make)

    def _assemble(self, name: str, recipe: Recipe, path: Path) -> None:
        layers = [self._layer(_debian, recipe.suite, recipe.packages, recipe.ubuntu_user)] if recipe.suite else []
        layers.append(self._layer(self._uv, recipe.uv, not recipe.suite))
        env = {"PATH": _PATH} | self._indexes.env
        env |= dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT", "NODE_EXTRA_CA_CERTS"), _BUNDLE)
        if index := env.get("PIP_INDEX_URL"):
            env["UV_DEFAULT_INDEX"] = index
        if recipe.python:
            layers.append(self._layer(_python, recipe.python))
            env |= {"PATH": f"/usr/local/bin:{_PATH}", "LANG": "C.UTF-8"}
        if recipe.workdir:
            layers.append(self._layer(_folder, recipe.workdir))
        settings = {
            "Env": [f"{key}={value}" for key, value in env.items()],
            "Cmd": ["python3" if recipe.python else "bash"],
            "WorkingDir": recipe.workdir,
        }
        _write_archive(path, name, layers, settings)


def _folder(root: Path, path: str) -> None:
    (root / path.lstrip("/")).mkdir(parents=True)


def _write_archive(path: Path, name: str, layers: list[Path], settings: dict) -> None:
    """Write the format of `docker save`."""
    unpacked_digests = []
    for layer in layers:
        with gzip.open(layer) as file:
            unpacked_digests.append("sha256:" + hashlib.file_digest(file, "sha256").hexdigest())
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": unpacked_digests},
        "history": [{"created_by": layer.name} for layer in layers],
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": [layer.name for layer in layers]}]
    with tarfile.open(path, "w") as archive:
        for member, value in (("manifest.json", manifest), ("config.json", config)):
            data, entry = json.dumps(value).encode(), tarfile.TarInfo(member)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
        for layer in layers:
            archive.add(layer, layer.name)
