"""Compares Sandyard's reading of Compose files with `docker-compose config`. It exits with 1 if any differ."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.compose_oracle import differences, ours, program, theirs


def files_below(path: Path) -> list[Path]:
    found = (file for file in path.rglob("*compose*") if file.suffix in (".yaml", ".yml") and file.is_file())
    return sorted(found) if path.is_dir() else [path]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="Compose files, or folders to search for *compose*.y[a]ml")
    parser.add_argument("--compose", type=Path, help="the docker-compose program; by default conda-forge's is fetched")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="a variable for both")
    arguments = parser.parse_args()
    if missing := [path for path in arguments.paths if not path.exists()]:
        parser.error(f"{missing[0]} does not exist")
    compose = arguments.compose or program()
    variables = {"HOME": os.path.expanduser("~")} | dict(each.partition("=")[::2] for each in arguments.env)
    counts = Counter({"read alike": 0, "refused by both": 0, "different": 0})
    for file in (file for path in arguments.paths for file in files_below(path)):
        mine, other = ours([file], variables), theirs(compose, [file], variables)
        if isinstance(mine, str) and isinstance(other, str):
            outcome, lines = "refused by both", [f"Sandyard: {mine}", f"Compose: {other.splitlines()[-1]}"]
        else:
            lines = list(differences(mine, other))
            outcome = "different" if lines else "read alike"
        counts[outcome] += 1
        if lines:
            print(f"{file}: {outcome}", *lines, sep="\n  ")
    print(f"{counts.total()} files: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return 1 if counts["different"] else 0


if __name__ == "__main__":
    sys.exit(main())
