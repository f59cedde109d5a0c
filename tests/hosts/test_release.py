"""Builds a release, installs its wheel in a clean virtualenv, and runs the programs of both architectures."""

import base64
import hashlib
import json
import os
import random
import shutil
import struct
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import filelock
import psutil
import pytest

from sandyard import __version__
from support.engines import run
from support.harness import REPO
from support.suite import QUICKER, SUITE, passed

pytestmark = [pytest.mark.long, pytest.mark.engines, pytest.mark.heavy, pytest.mark.timeout(1800)]

PROGRAMS = {"x86_64": ["guest", "init", "launcher"], "aarch64": ["guest", "launcher"]}
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
PT_DYNAMIC, PT_INTERP = 2, 3
ON_HOST = '[backends.here]\ndriver = "host"'

# Debian 12's qemu-user refuses PR_SET_CHILD_SUBREAPER, so a subreaper cannot hold on to its command's orphans.
NOT_EMULATED = [
    "test_a_timeout_reaches_a_process_that_has_left_its_parent_and_its_session",
    "test_a_kill_reaches_what_a_command_detached_after_killing_its_parent",
]


@pytest.fixture(scope="module")
def dist(module_scratch):
    """Built beside this checkout's own programs, and with settings that would spoil any that they reached."""
    env = os.environ | {"CC": "false", "SANDYARD_CFLAGS": "--no-such-flag", "SANDYARD_ARCHES": "riscv64"}
    with filelock.FileLock(REPO / ".venv/release.lock"):  # two workers would install its tools at once
        made = run(REPO / "scripts/release", module_scratch / "dist", env=env)
    wheel, sdist = map(Path, sorted(made.splitlines()))
    return wheel, sdist


@pytest.fixture(scope="module")
def venv(dist, module_scratch):
    run(sys.executable, "-m", "venv", folder := module_scratch / "release")
    run(folder / "bin/pip", "install", "--constraint", REPO / "constraints.txt", f"{dist[0]}[testing]")
    return folder


@pytest.fixture
def emulated(venv):
    """The installation's guest is the aarch64 one, under qemu-user. No binfmt handler is needed, or installed."""
    if not shutil.which("qemu-aarch64"):
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-qq", "--no-install-recommends", "qemu-user")
    [native] = venv.glob("lib/*/site-packages/sandyard/_native")
    guest, foreign = native / "x86_64/sandyard-guest", native / "aarch64/sandyard-guest"
    aside = guest.rename(guest.with_suffix(".aside"))
    names = f'-DEMULATOR="{shutil.which("qemu-aarch64")}"', f'-DGUEST="{foreign}"'
    run("cc", *names, Path(__file__).with_name("emulated_guest.c"), "-o", guest)
    yield foreign
    aside.replace(guest)


def sandyard(venv, own, *arguments):
    command = [venv / "bin/sandyard", *arguments]
    return subprocess.run(command, cwd=own.home.parent, env=own.env, capture_output=True, text=True)


def suite(venv, scratch, config, *arguments):
    (scratch / "config.toml").write_text(config)
    env = os.environ | {"SANDYARD_CONFIG": str(scratch / "config.toml")}
    command = [venv / "bin/python", *SUITE[1:], *QUICKER, *arguments]
    done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
    print(done.stdout)
    return done


def test_the_wheel_suits_any_machine_and_has_static_programs_for_both(dist):
    assert dist[0].name == f"sandyard-{__version__}-py3-none-any.whl"
    with zipfile.ZipFile(dist[0]) as wheel:
        native = {name.removeprefix("sandyard/_native/") for name in wheel.namelist() if "/_native/" in name}
        programs = [(arch, f"{arch}/sandyard-{name}") for arch, names in PROGRAMS.items() for name in names]
        assert native == {name for _, name in programs} | {f"{arch}/NOTICE" for arch in PROGRAMS}
        for arch, name in programs:
            data = wheel.read(entry := wheel.getinfo(f"sandyard/_native/{name}"))
            magic, machine, table, size, count = struct.unpack_from("<4s14xH12xQ14xHH", data)
            segments = {struct.unpack_from("<I", data, table + size * index)[0] for index in range(count)}
            assert (magic, machine, segments & {PT_DYNAMIC, PT_INTERP}) == (b"\x7fELF", ELF_MACHINES[arch], set())
            assert entry.external_attr >> 16 & 0o111 == 0o111
            assert b"glibc" not in data.lower()
        for arch in PROGRAMS:
            assert b"Rich Felker" in wheel.read(f"sandyard/_native/{arch}/NOTICE")
            # It travels in a ConfigMap.
            assert len(base64.b64encode(wheel.read(f"sandyard/_native/{arch}/sandyard-guest"))) < 1 << 20


def test_the_sdist_has_the_sources_and_no_program(dist):
    with tarfile.open(dist[1]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {"LICENSE", "native/hatch_build.py", "native/guest/main.c"} <= names
    assert not [name for name in names if "_native/" in name or ".venv" in name]


def test_the_readmes_job(venv, own, scratch):
    shutil.copytree(REPO / "examples/sales", scratch / "examples/sales")
    [job] = [line for line in (REPO / "README.md").read_text().splitlines() if line.startswith("sandyard run ")][:1]
    for arguments in (["doctor"], job.split()[1:]):
        assert (done := sandyard(venv, own, *arguments)).returncode == 0, done.stdout + done.stderr
    assert json.loads((scratch / "summary.json").read_text())["total"] == "4683.97"
    assert own.server().cmdline()[0].startswith(str(venv))


def test_conformance_on_local(venv, scratch):
    assert passed(suite(venv, scratch, "")) > 100


def test_the_aarch64_guest_runs_commands_and_moves_files(venv, emulated, own, scratch):
    own.configure(ON_HOST)
    assert sandyard(venv, own, "list").returncode == 0  # so that the server is the wheel's
    (scratch / "up/inner").mkdir(parents=True)
    (scratch / "up/inner/data").write_bytes(data := random.Random(0).randbytes(3_000_001))
    with own.client.create(isolation="none", network="open") as box:
        process = box.spawn("echo $PPID; cat; echo e >&2; exit 7")
        parent = psutil.Process(int(next(process.stream()).data))
        assert parent.cmdline()[:2] == [shutil.which("qemu-aarch64"), str(emulated)]
        process.feed("é\n")
        result = process.wait()
        assert (result.exit_code, result.stdout.split()[1:], result.stderr) == (7, ["é"], "e\n")

        box.files.upload(scratch / "up", "tree")
        assert box.exec("sha256sum tree/inner/data").stdout.split()[0] == hashlib.sha256(data).hexdigest()
        box.files.download("tree", scratch / "down")
    assert (scratch / "down/inner/data").read_bytes() == data


@pytest.mark.usefixtures("emulated")
def test_conformance_of_the_aarch64_guest(venv, scratch):
    known = [word for name in NOT_EMULATED for word in ("--known-failure", name)]
    assert passed(suite(venv, scratch, ON_HOST, "--backend", "here", *known)) > 80
