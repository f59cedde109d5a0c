"""A machine's mount table."""

import re
from dataclasses import dataclass
from pathlib import Path

from sandyard.backends.local.system import HERE, System


@dataclass(frozen=True)
class Mount:
    root: Path
    point: Path
    type: str
    options: frozenset[str]


def _path(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))


def mounts(system: System = HERE) -> list[Mount]:
    table = []
    for line in system.read("/proc/self/mountinfo").split("\n")[:-1]:
        ours, theirs = (half.split(" ") for half in line.split(" - ", 1))
        table.append(Mount(_path(ours[3]), _path(ours[4]), theirs[0], frozenset(theirs[-1].split(","))))
    return table
