"""Reads the value of `RUN --mount`. All of it raises `ValueError`."""

import csv
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

from sandyard.model.base import suggest
from sandyard.model.mounts import is_within
from sandyard.model.secrets import FOLDER as SECRETS_FOLDER
from sandyard.model.units import parse_size
from sandyard.model.validation import check_path
from sandyard.server.node.builds.dockerfile import truth

_SYNONYMS = {"src": "source", "dst": "target", "destination": "target", "readonly": "ro", "readwrite": "rw"}
_COMMON, _OWNED = {"type", "target", "id", "ro", "rw"}, {"uid", "gid", "mode"}
_OPTIONS = {
    "bind": {*_COMMON, "from", "source"},
    "cache": {*_COMMON, *_OWNED, "from", "source", "sharing"},
    "tmpfs": {*_COMMON, "size"},
    "secret": {*_COMMON, *_OWNED, "source", "required", "env"},
    "ssh": {*_COMMON, *_OWNED, "required"},
}
_MODES = {"cache": "755", "tmpfs": "1777"}
_SANDBOX_FOLDERS = "/dev", "/proc", "/sys", "/.sandyard"
_SANDBOX_FILES = "/etc/hosts", "/etc/hostname", "/etc/resolv.conf"  # they replace an image's, and so a mount's


@dataclass(frozen=True)
class Mount:
    kind: str
    target: str  # absolute; empty for a secret that is only a variable, and for an SSH agent at its usual place
    id: str = ""
    origin: str | None = None  # the stage or the image that `from` names
    source: str = "/"
    is_writable: bool = True
    is_exclusive: bool = False  # one step at a time may use this cache
    is_required: bool = False
    variable: str | None = None
    uid: int = 0
    gid: int = 0
    mode: int = 0o755


def _options(text: str, expand: Callable[[str], str]) -> dict[str, str]:
    try:
        fields = next(csv.reader([text], strict=True))
    except csv.Error as error:
        raise ValueError(f"--mount takes KEY=VALUE with commas between them ({error})") from None
    options = {}
    for name, has_value, value in (each.partition("=") for each in fields):
        key = _SYNONYMS.get(name.lower(), name.lower())
        if not has_value and key not in ("ro", "rw", "required"):
            raise ValueError(f"--mount takes KEY=VALUE with commas between them, not {name[:40]!r}")
        options[key] = expand(value) if has_value else "true"
    if (kind := options.get("type", "bind").lower()) not in _OPTIONS:
        raise ValueError(f"--mount has no type {kind[:40]!r}; {suggest(kind[:40], _OPTIONS)}")
    for key in sorted(options.keys() - _OPTIONS[kind]):
        raise ValueError(f"--mount=type={kind} takes no {key[:40]!r}; {suggest(key[:40], _OPTIONS[kind])}")
    return options | {"type": kind}


def _number(name: str, text: str) -> int:
    if not re.fullmatch("0*[0-7]{1,4}" if name == "mode" else "[0-9]{1,10}", text) or int(text) >= (1 << 32) - 1:
        raise ValueError(f"--mount takes {'an octal' if name == 'mode' else 'a'} number as {name}, not {text[:40]!r}")
    return int(text, 8 if name == "mode" else 10)


def _target(kind: str, stated: str, workdir: str) -> str:
    if not stated:
        if kind in ("secret", "ssh"):
            return ""
        raise ValueError(f"--mount=type={kind} needs target=PATH")
    target = check_path(posixpath.normpath("/" + posixpath.join(workdir, stated).lstrip("/")))
    if (kind, target) == ("tmpfs", "/dev/shm"):
        return ""  # every sandbox has that one
    is_replaced = target in _SANDBOX_FILES and kind != "secret"
    if target == "/" or is_replaced or any(is_within(target, folder) for folder in _SANDBOX_FOLDERS):
        raise ValueError(f"the sandbox needs {target[:200]} itself; mount at another path")
    return target


def read(text: str, workdir: str, expand: Callable[[str], str]) -> Mount:
    options = _options(text, expand)
    kind, target, name = options["type"], options.get("target", ""), options.get("id", "")
    if kind == "secret":
        if name and options.get("source"):
            raise ValueError("a secret takes an id or a source, which mean the same; give only one")
        if not (name := name or options.pop("source", "") or posixpath.basename(target)):
            raise ValueError("--mount=type=secret needs id=NAME")
        if not target and "env" not in options:
            target = f"{SECRETS_FOLDER}/{posixpath.basename(name)}"
    if (sharing := options.get("sharing", "shared").lower()) not in ("shared", "private", "locked"):
        raise ValueError(f"--mount takes shared, private or locked as sharing, not {sharing[:40]!r}")
    if not re.fullmatch(r"[^=\s\0]{1,256}", options.get("env", "A")) or not options.get("env", "").isprintable():
        raise ValueError("--mount takes the name of a variable as env")
    if options.get("size", "0") != "0":
        parse_size(options["size"])
    is_writable = truth("rw", options["rw"]) if "rw" in options else kind != "bind"
    return Mount(
        kind,
        _target(kind, target, workdir),
        name or posixpath.normpath(target),
        options.get("from") or None,
        check_path(options.get("source") or "/"),
        not truth("ro", options["ro"]) if "ro" in options else is_writable,
        sharing != "shared",
        truth("required", options.get("required", "false")),
        options.get("env"),
        _number("uid", options.get("uid", "0")),
        _number("gid", options.get("gid", "0")),
        _number("mode", options.get("mode", _MODES.get(kind, "400"))),
    )
