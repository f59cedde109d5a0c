"""Builds the `python3` of the `base` template: a virtual environment on the interpreter that runs the server.

Packages go into it whoever owns the interpreter, and whether or not its distribution allows pip to touch it.
"""

import importlib.util
import os
import shutil
import site
import ssl
import sys
import sysconfig
import zipfile
from pathlib import Path

VENV = "/opt/sandyard/python"
_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_PIP_SCRIPT = f'#!/bin/sh\nexec {VENV}/bin/python3 -m pip "$@"\n'


def interpreter() -> Path:
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def _data_paths() -> list[Path]:
    """Return the certificate authorities, time zones and terminal descriptions in the interpreter's own prefix.

    conda's Python looks for them there, under the paths that were compiled into it, and not in the system's folders.
    """
    tls, prefix = ssl.get_default_verify_paths(), Path(sys.base_prefix)
    zones = (sysconfig.get_config_var("TZPATH") or "").split(os.pathsep)
    settings = Path(tls.openssl_cafile).with_name("openssl.cnf")
    paths = [*map(Path, (tls.openssl_cafile, tls.openssl_capath, *zones)), settings, prefix / "share/terminfo"]
    there = [path for path in paths if path.is_absolute() and path.exists()]
    return [path for path in there if prefix.resolve() in (path.parent.resolve() / path.name).parents]


def needed_paths() -> list[Path]:
    """List what the interpreter needs. That is not its whole prefix, which can be somebody's home folder."""
    prefix = Path(sys.base_prefix).resolve()
    parts = [prefix / name for name in ("lib", "lib64", "include")]
    data = [path for path in _data_paths() if not any(map(path.is_relative_to, parts))]
    return [interpreter(), *(part for part in parts if part.is_dir()), *data]


def _supply_pip(packages: Path) -> None:
    if any(Path(folder, "pip").is_dir() for folder in site.getsitepackages([sys.base_prefix])):
        return
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled")
    for folder in (bundled, Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or "/usr/share/python-wheels")):
        for wheel in folder.glob("pip-*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
            return
    if (ours := importlib.util.find_spec("pip")) and ours.origin:
        shutil.copytree(Path(ours.origin).parent, packages / "pip")


def write_environment(root: Path) -> None:
    venv = root / VENV.lstrip("/")
    packages = venv / f"lib/python{_VERSION}{'t' if 't' in sys.abiflags else ''}/site-packages"
    packages.mkdir(parents=True)
    (venv / "lib64").symlink_to("lib")
    (venv / "bin").mkdir()
    settings = (
        f"home = {interpreter().parent}\ninclude-system-site-packages = true\nversion = {sys.version.split()[0]}\n"
    )
    (venv / "pyvenv.cfg").write_bytes(os.fsencode(settings))
    for name in ("python", "python3", f"python{_VERSION}"):
        (venv / "bin" / name).symlink_to(interpreter())
    for name in ("pip", "pip3"):
        (venv / "bin" / name).write_text(_PIP_SCRIPT)
    _supply_pip(packages)
