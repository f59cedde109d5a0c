"""Translates a service's volumes, bind mounts, folders in memory, configs and secrets."""

import hashlib
import os
import posixpath
import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from sandyard.compose.keys import other_keys
from sandyard.compose.plan import FileCopy, ServicePlan
from sandyard.compose.project import Project
from sandyard.compose.units import bytes_of
from sandyard.model.mounts import is_within
from sandyard.model.secrets import FOLDER as SECRETS_FOLDER

# `unshared` is for a stack that cannot mount this machine's files. It copies those that are only read.
Binds = Literal["share", "copy", "unshared"]

_ENGINE_SOCKETS = "docker.sock", "podman.sock", "containerd.sock"
_USUAL_TMPFS_OPTIONS = "rw", "nosuid", "nodev", "noexec", "relatime", "noatime", "strictatime", "defaults"
_VOLUME_KEYS = {"type", "source", "target", "read_only", "consistency", "bind", "volume", "tmpfs"}


def _own_name(*parts: object) -> str:
    return "anonymous-" + hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _mode_of(value: str | int) -> int:
    return value if isinstance(value, int) else int(value, 8)


@dataclass
class Mounts:
    """Adds to one service's plan. `refuse` takes what cannot be honoured and why, and `add` a field and its entry."""

    project: Project
    service: str
    plan: ServicePlan
    binds: Binds
    refuse: Callable[[str, str | None], None]
    warn: Callable[[str], None]
    add: Callable[[str, dict[str, Any]], None]

    def volume(self, entry: Mapping[str, Any]) -> None:
        options = entry.get(entry["type"]) or {}
        known = {"create_host_path", "selinux", "nocopy", "labels", "size", "mode"}
        mount = {"path": entry["target"], "mode": "read" if entry.get("read_only") else "write"}
        for key in (*other_keys(entry, _VOLUME_KEYS), *other_keys(options, known)):
            self.refuse(f"the option {key} of the mount at {entry['target']}", None)
        if entry["type"] == "bind":
            self._bind(Path(entry["source"]), mount, creates=options.get("create_host_path", "bind" in entry))
        elif entry["type"] == "tmpfs":
            size, mode = options.get("size"), options.get("mode")
            stated = {"size": size and bytes_of(size), "mode": mode and _mode_of(mode)}
            self.add("tmpfs", {"path": entry["target"]} | {key: value for key, value in stated.items() if value})
        elif entry["type"] != "volume":
            self.refuse(f"a mount of the type {entry['type']}", None)
        elif (declared := self.project.config.get("volumes", {}).get(entry.get("source")) or {}).get("external"):
            self.add("volumes", mount | {"name": declared["name"]})
        else:
            name = entry.get("source") or _own_name(self.service, entry["target"])
            self.add("stack_volumes", mount | {"name": name, "nocopy": bool(options.get("nocopy"))})

    def _bind(self, source: Path, mount: dict[str, Any], *, creates: bool) -> None:
        source, what = Path(os.path.realpath(source)), f"the mount of {source}"
        exists = os.path.exists(source)
        if source.name in _ENGINE_SOCKETS:
            self.refuse(what, "an engine's socket gives control of its host, and no backend offers it")
        elif exists and not (stat.S_ISDIR(kind := source.stat().st_mode) or stat.S_ISREG(kind)):
            self.refuse(what, "only folders and regular files can be mounted")
        elif not (exists or creates):
            raise ValueError(f"{source} does not exist; make it, or correct the path")
        elif self.binds == "share":
            self.plan.missing_folders += [] if exists else [source]
            self.add("mounts", mount | {"source": str(source)})
        elif self.binds == "unshared" and mount["mode"] == "write":
            why = "only `local`, through your private server, can write to this machine's files"
            self.refuse(what, f'{why}; add :ro, or give it a copy with --binds copy (binds="copy")')
        else:
            self._copy(source, mount)

    def _writers(self, source: Path) -> list[tuple[str, str]]:
        """Return each service that can write to this source, with the path at which it has it."""
        return [
            (name, mount["target"])
            for name, service in self.project.config["services"].items()
            for mount in (service.get("volumes", ()) if self.project.is_active(name) else ())
            if mount["type"] == "bind" and not mount.get("read_only") and Path(mount["source"]).resolve() == source
        ]

    def _copy(self, source: Path, mount: dict[str, Any]) -> None:
        """A folder becomes a volume, which hides what the image has there. Services share one that is written to."""
        path, writers, services = mount["path"], self._writers(source), self.project.config["services"]
        if writers and not source.is_file():
            self.add("stack_volumes", mount | {"name": _own_name(source), "nocopy": True})
            if writers[0] != (self.service, path):  # that one brings the files
                if mount["mode"] == "write" and services[writers[0][0]].get("user") != services[self.service].get(
                    "user"
                ):
                    self.warn(f"shares a copy at {path} that belongs to the user of the service {writers[0][0]}")
                return
        elif not source.is_file():
            self.add("stack_volumes", {"name": _own_name(self.service, path), "path": path, "nocopy": True})
        if mount["mode"] == "read":
            self.warn(f"gets a copy of its own at {path}, which is not read-only")
        elif source.is_file() and len(writers) > 1:
            self.warn(f"gets a copy of its own at {path}, whose changes no other service sees")
        if source.exists():
            self.plan.copies.append(FileCopy(path, source))

    def tmpfs(self, text: str) -> None:
        path, _, listed = text.partition(":")
        entry: dict[str, Any] = {"path": path}
        for name, _, value in (option.partition("=") for option in listed.split(",") if option):
            if name == "size" and not value.endswith("%"):
                entry["size"] = bytes_of(value) or None
            elif name in ("mode", "uid", "gid"):
                entry[name] = int(value, 8 if name == "mode" else 10)
            elif name == "exec":
                entry["executable"] = True
            elif name not in _USUAL_TMPFS_OPTIONS:
                self.refuse(f"the option {name} of the tmpfs at {path}", None)
        self.add("tmpfs", entry)

    def contents(self, section: str, name: str) -> Path | bytes | None:
        """Return the file or the text of a config or a secret."""
        declared = self.project.config[section][name]
        for key in other_keys(declared, {"name", "file", "content", "environment", "labels"}):
            self.refuse(f"{key} in {section}.{name}", "give it a `file`, or an `environment` variable")
            return None
        if file := declared.get("file"):
            if not os.path.isfile(file):
                raise ValueError(f"{section}.{name} names {file}, which is no file; make it, or correct the path")
            return Path(file)
        if variable := declared.get("environment"):
            if variable not in self.project.variables:
                raise ValueError(f"{section}.{name} needs the variable {variable}; set it")
            return os.fsencode(self.project.variables[variable])
        return os.fsencode(declared.get("content") or "")

    def file(self, section: str, entry: Mapping[str, Any]) -> None:
        is_secret = section == "secrets"
        path = posixpath.join(SECRETS_FOLDER if is_secret else "/", entry.get("target") or entry["source"])
        if (source := self.contents(section, entry["source"])) is None:
            return
        if isinstance(source, Path) and not is_secret and self.binds == "share":
            self._bind(source, {"path": path, "mode": "read"}, creates=False)
            return
        owner = f"{entry.get('uid') or 0}:{entry.get('gid') or 0}"
        self.plan.copies.append(FileCopy(path, source, _mode_of(entry.get("mode") or 0o444), owner, is_secret))

    def finish(self) -> None:
        """Keep a folder's copy out of the mounts that lie within it, and put outer copies first."""
        fields = self.plan.fields
        paths = [each["path"] for key in ("stack_volumes", "tmpfs", "volumes") for each in fields.get(key, ())]

        def within(folder: str) -> tuple[str, ...]:
            return tuple(
                posixpath.relpath(path, folder) for path in paths if path != folder and is_within(path, folder)
            )

        copies = sorted(self.plan.copies, key=lambda copy: copy.path.count("/"))
        self.plan.copies = [replace(copy, left_out=within(copy.path)) for copy in copies]


def misplaced_copies(name: str, services: Mapping[str, ServicePlan]) -> Iterator[tuple[str, str]]:
    """Yield the path of each file that would not behave as Docker's mount of it does, since it is written. Say why."""
    fields = services[name].fields
    others = (each.fields.get("stack_volumes", ()) for other, each in services.items() if other != name)
    shared = {volume["name"] for volumes in others for volume in volumes}
    mounts = [*fields.get("stack_volumes", ()), *fields.get("tmpfs", ())]
    for copy in services[name].copies:
        around = (mount for mount in mounts if is_within(copy.path, mount["path"]))
        holder = max(around, key=lambda mount: len(mount["path"]), default={"path": "/", "name": None})
        if holder["path"] == copy.path or (copy.secret and is_within(copy.path, SECRETS_FOLDER)):
            continue
        if holder.get("mode") == "read" or (holder["path"] == "/" and fields.get("read_only")):
            yield copy.path, f"it is put in as a copy, and {holder['path']} is read-only; build it into the image"
        elif holder.get("name") in shared:
            yield copy.path, f"other services would see it in the volume at {holder['path']}; move it out of that"
        elif "name" not in holder and not copy.secret:
            yield copy.path, f"it would be lost with the tmpfs at {holder['path']} at a stop; move it out of that"
