"""Converts Terminal-Bench's tasks to Harbor's format, and decides from their files which tasks can be started."""

import re
import shutil
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import yaml

from .commands import HarnessError, run
from .standins import REVISION, recipe_for
from .tools import HARBOR, Tools, cached, digest_of

_HEAVY = r"\b(torch|tensorflow|jax|transformers|cuda|qemu|texlive|r-base|openjdk|default-jdk|llvm|spark|hadoop)"
_COMPILES = r"\b(build-essential|gcc|cmake|cargo|scipy|scikit-learn|opencv|ffmpeg|postgresql|npm)\b"
_DOWNLOAD = (
    r"\b(?:curl|wget|git +clone|ADD|urlretrieve|--index-url)\b[^\n]*?https?://([a-z0-9-]+(?:\.[a-z0-9-]+)*\.[a-z]+)"
)


@dataclass(frozen=True)
class Task:
    name: str
    folder: Path
    skipped: str = ""  # the reason
    images: tuple[str, ...] = ()
    digest: str = ""  # of all that its result depends on, other than the side
    outside_hosts: tuple[str, ...] = ()  # that it seems to download from
    weight: int = 0  # a guess at its cost, to run the light tasks first
    is_composed: bool = False


def image_names(dockerfile: str) -> list[str]:
    """Return every image that a build could ask for. A name that is not understood comes back as it was written."""
    names = re.findall(r"(?im)^\s*#\s*syntax\s*=\s*(\S+)", dockerfile)
    arguments: dict[str, str] = {}
    stages: list[str] = []

    def add(word: str) -> None:
        name = re.sub(
            r"\$\{(\w+)\}|\$(\w+)", lambda found: arguments.get(found[1] or found[2], found[0]), word.strip("\"'")
        )
        if name.lower() not in (*stages, "scratch") and not name.isdigit():
            names.append(name)

    for keyword, rest in _instructions(dockerfile):
        words = rest.split()
        if keyword == "ARG" and not stages:
            arguments |= {name: value.strip("\"'") for name, value in re.findall(r"(\w+)=(\S+)", rest)}
        elif keyword == "FROM" and (operands := [word for word in words if not word.startswith("--")]):
            add(operands[0])
            stages.append(operands[2].lower() if len(operands) > 2 else "")
        else:
            for flag in takewhile(lambda word: word.startswith("--"), words):
                for source in re.findall(r"(?:^--|[=,])from=([^,]+)", flag):
                    add(source)
    return list(dict.fromkeys(names))


def _instructions(dockerfile: str) -> Iterator[tuple[str, str]]:
    """Yield each keyword and the rest of its line, without comments and the bodies of here-documents."""
    lines, pending = iter(dockerfile.splitlines()), ""
    for line in lines:
        if not (line := line.strip()) or line.startswith("#"):
            continue
        if line.endswith("\\"):
            pending += line[:-1] + " "
            continue
        keyword, *rest = (pending + line).split(maxsplit=1)
        pending = ""
        yield keyword.upper(), "".join(rest)
        for end in re.findall(r"(?:^|\s)\d*<<-?\s*[\"']?(\w+)", "".join(rest)):
            ahead = list(lines)
            stripped = [each.strip() for each in ahead]
            # With no such line it was no here-document, and what follows must still be read.
            yield from _instructions("\n".join(ahead[stripped.index(end) + 1 :] if end in stripped else ahead))


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""


def _sources_of_images(environment: Path, compose: str) -> tuple[list[str], list[str]]:
    """Return the text of each service's Dockerfile, and the images of the services that have none."""
    services = yaml.safe_load(compose.replace("${CONTEXT_DIR}", "."))["services"] if compose else {}
    dockerfiles, prebuilt = [], []
    for name, service in ({"main": {}} | services).items():
        if build := service.get("build", "." if name == "main" else None):
            build = build if isinstance(build, dict) else {"context": build}
            dockerfiles.append(_read(environment / build.get("context", ".") / build.get("dockerfile", "Dockerfile")))
        else:
            prebuilt.append(service["image"])
    return dockerfiles, prebuilt


def _examine(source: Path, folder: Path, index_hosts: Collection[str]) -> Task:
    def skip(reason: str) -> Task:
        return Task(source.name, folder, skipped=reason)

    if not (folder / "task.toml").exists():
        return skip("Harbor cannot convert it")
    compose = _read(folder / "environment/docker-compose.yaml")
    if re.search(r"privileged: true|devices:|network_mode: .?host|(?m:^ *- /\S*:/)", compose):
        return skip("it asks for privileges or for parts of the host")
    if not (solution := "\n".join(map(_read, folder.glob("**/solution/solve.sh")))):
        return skip("it has no solution")
    dockerfiles, prebuilt = _sources_of_images(folder / "environment", compose)
    dockerfile = "\n".join(dockerfiles)
    images = [*dict.fromkeys([*(name for each in dockerfiles for name in image_names(each)), *prebuilt])]
    if not (images and all(dockerfiles)):
        return skip("it has no Dockerfile with a base image")
    if missing := [name for name in images if not recipe_for(name)]:
        return skip(f"there is no stand-in for {', '.join(missing)}")
    text = "\n".join([dockerfile, solution, _read(folder / "tests/test.sh")])
    text = re.sub(r"(?m)^\s*#.*\n", "", text).replace("\\\n", " ")
    hosts = set(re.findall(_DOWNLOAD, text)) - {*index_hosts, "astral.sh"}
    weight = 10 * len(set(re.findall(_HEAVY, text))) + 2 * len(set(re.findall(_COMPILES, text)))
    weight += len(re.findall(r"\b(?:apt|apt-get|pip3?|npm)\b[^\n&;]* install\b", text))
    weight += int(tomllib.loads(_read(folder / "task.toml")).get("agent", {}).get("timeout_sec", 0) // 1800)
    digest = f"{digest_of(folder, folder.rglob('*'))}-{REVISION}"
    return Task(source.name, folder, "", tuple(images), digest, tuple(sorted(hosts)), weight, bool(compose))


def find_sources(checkout: Path) -> list[Path]:
    for folder in (checkout / "tasks", checkout):
        for name in ("task.yaml", "task.toml"):
            if found := sorted(file.parent for file in folder.glob(f"*/{name}")):
                return found
    raise HarnessError(f"{checkout} holds no tasks. Name a checkout of Terminal-Bench, or a folder of Harbor's tasks.")


def load_tasks(sources: list[Path], cache: Path, tools: Tools, index_hosts: Collection[str]) -> list[Task]:
    """Return every task, with the lightest first and those that seem to need other hosts last."""
    parent, converted = sources[0].parent, cache / "tasks"

    def convert() -> None:
        if (sources[0] / "task.yaml").exists():
            log = tools.harbor("task", "migrate", "--input", parent, "--output", converted)
            (cache / "migrate.log").write_text(log)
        else:
            shutil.copytree(parent, converted, symlinks=True)
        run("chmod", "-R", "a+rX", converted)

    cached(converted, (HARBOR, digest_of(parent, parent.rglob("*"))), convert)
    tasks = [_examine(source, converted / source.name, index_hosts) for source in sources]
    return sorted(tasks, key=lambda task: (bool(task.skipped), bool(task.outside_hosts), task.weight, task.name))


def without_work(task: Task, parent: Path) -> Path:
    """Copy a task, with a solution and a test that do nothing. All the time that its trial takes is overhead."""
    shutil.rmtree(parent, ignore_errors=True)
    folder = shutil.copytree(task.folder, parent / task.name, symlinks=True)
    (folder / "solution/solve.sh").write_text("#!/bin/sh\n")
    (folder / "tests/test.sh").write_text("#!/bin/sh\necho 1 >/logs/verifier/reward.txt\n")
    return folder
