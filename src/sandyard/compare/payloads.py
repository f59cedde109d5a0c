"""The files of the test run and the build. They need sh, cat, mkdir, tar, gzip, sed and sha256sum, as in BusyBox."""

import gzip
import hashlib
import io
import random
import tarfile
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

TESTS, PACKAGES, FILES_EACH = 40, 60, 20

_LIBRARY = """\
gcd() { if [ "$2" -eq 0 ]; then echo "$1"; else gcd "$2" $(($1 % $2)); fi; }
slug() { echo "$1" | sed 's/[^a-z0-9][^a-z0-9]*/-/g'; }
"""
_RUN_TESTS = """\
passed=0
for test in tests/*.sh; do
  sh "$test" || { echo "$test failed" >&2; exit 1; }
  passed=$((passed + 1))
done
echo "$passed passed"
"""
_BUILD = """\
build() {
  [ ! -f "out/$1" ] || return 0
  tar -xzf "vendor/$1.tar.gz" -C deps
  read -r needs < "deps/$1/needs"
  for need in $needs; do build "$need"; done
  read -r needs < "deps/$1/needs"
  inputs=
  for need in $needs; do inputs="$inputs out/$need"; done
  cat $inputs "deps/$1"/src/* | sha256sum > "out/$1"
}
export LC_ALL=C
mkdir deps out
build app
cat out/app
"""


class Payload(NamedTuple):
    archive: bytes  # with `run.sh` in it
    expected: str  # what that prints, worked out here


def tar_of(files: Mapping[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = len(content), 1_000_000_000
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


@cache
def test_run() -> Payload:
    files = {"run.sh": _RUN_TESTS, "library.sh": _LIBRARY}
    for number in range(1, TESTS + 1):
        files[f"tests/{number:02}.sh"] = (
            f'. ./library.sh\n[ "$(gcd {number * 21} {number * 34})" = {number} ] && '
            f'[ "$(slug "case #{number}")" = case-{number} ]\n'
        )
    return Payload(tar_of({name: text.encode() for name, text in files.items()}), f"{TESTS} passed\n")


@cache
def build() -> Payload:
    """Return the build workload. Each package's output is a hash of its sources and its dependencies' outputs."""
    rng = random.Random(0)
    files, outputs = {"run.sh": _BUILD.encode()}, dict[str, bytes]()
    for name in (*(f"lib{number:02}" for number in range(PACKAGES - 1)), "app"):
        needs = list(outputs) if name == "app" else rng.sample(list(outputs), min(len(outputs), 4))
        sources = {f"{name}/src/{number:02}.txt": rng.randbytes(1024).hex().encode() for number in range(FILES_EACH)}
        package = tar_of({f"{name}/needs": f"{' '.join(needs)}\n".encode(), **sources})
        files[f"vendor/{name}.tar.gz"] = gzip.compress(package, 1, mtime=0)
        digest = hashlib.sha256(b"".join([*(outputs[need] for need in needs), *sources.values()]))
        outputs[name] = f"{digest.hexdigest()}  -\n".encode()
    return Payload(tar_of(files), outputs["app"].decode())
