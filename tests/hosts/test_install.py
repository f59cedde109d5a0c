"""Installs into a clean virtualenv outside the checkout. These need the package index."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.harness import REPO

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_wheel(source, scratch):
    run(sys.executable, "-m", "build", "--outdir", scratch / "dist", source)  # the wheel is built from the sdist
    [wheel] = (scratch / "dist").glob("*.whl")
    assert {"sandyard/py.typed", "sandyard/testing/pytest.ini"} <= set(zipfile.ZipFile(wheel).namelist())
    return wheel


def from_git(source, _):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *arguments, cwd=source)
    return f"git+file://{source}"


@pytest.mark.parametrize("package", [from_wheel, pytest.param(from_git, marks=pytest.mark.long)])
def test_a_clean_install_runs_the_main_job(own, scratch, package):
    source = scratch / "source"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPO).split("\0")[:-1]:
        if (REPO / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, source / name)
    run(sys.executable, "-m", "venv", scratch / "venv")
    run(scratch / "venv/bin/pip", "install", "--constraint", REPO / "constraints.txt", package(source, scratch))
    (source / "examples").rename(scratch / "examples")
    shutil.rmtree(source)

    job = "run --upload examples/sales:/workspace --download summary.json -- python3 summarize.py sales.csv"
    run(scratch / "venv/bin/sandyard", *job.split(), cwd=scratch, env=own.env)
    assert json.loads((scratch / "summary.json").read_text())["total"] == "4683.97"
    assert own.server().cmdline()[0].startswith(str(scratch / "venv"))
    assert [(info.state, info.cleanup) for info in own.client.list(include_ended=True)] == [("succeeded", "confirmed")]
