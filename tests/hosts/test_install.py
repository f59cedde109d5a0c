"""Installs into a clean environment outside the checkout. These need the package index."""

import json
import os
import shutil
import sys
import zipfile

import pytest

from support.engines import run
from support.harness import REPO

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

CONSTRAINTS = REPO / "constraints.txt"
CONDA_DATA = """
import curses, datetime, ssl, zoneinfo
curses.setupterm("xterm-256color", 1)
authorities = ssl.create_default_context().cert_store_stats()["x509_ca"]
print(authorities > 50, zoneinfo.ZoneInfo("Asia/Tokyo").tzname(datetime.datetime.now()))
"""


@pytest.fixture(scope="module")
def source(module_scratch):
    folder = module_scratch / "source"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPO).split("\0")[:-1]:
        if (REPO / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def wheel(source, module_scratch):
    run(sys.executable, "-m", "build", "--outdir", module_scratch / "dist", source)  # it is built from the sdist
    [made] = (module_scratch / "dist").glob("*.whl")
    assert {"sandyard/py.typed", "sandyard/testing/pytest.ini"} <= set(zipfile.ZipFile(made).namelist())
    return made


def conda_python(folder, version=""):
    """Return conda-forge's Python of that version, or its newest."""
    run(
        "micromamba",
        "create",
        "-qy",
        "-r",
        f"{folder}.mamba",
        "-p",
        folder,
        "-c",
        "conda-forge",
        f"python{version}",
        "pip",
    )
    return folder / "bin/python"


def assert_runs_the_main_job(own, scratch, program):
    job = "--download summary.json -- python3 summarize.py sales.csv"
    run(program, "run", "--upload", f"{REPO}/examples/sales:/workspace", *job.split(), cwd=scratch, env=own.env)
    assert json.loads((scratch / "summary.json").read_text())["total"] == "4683.97"
    assert own.server().cmdline()[0].startswith(str(scratch))
    assert [(info.state, info.cleanup) for info in own.client.list(include_ended=True)] == [("succeeded", "confirmed")]


def assert_installs_in_a_virtualenv(own, scratch, package):
    run(sys.executable, "-m", "venv", scratch / "venv")
    run(scratch / "venv/bin/pip", "install", "--constraint", CONSTRAINTS, package)
    assert_runs_the_main_job(own, scratch, scratch / "venv/bin/sandyard")


@pytest.mark.matrix
def test_a_clean_install_runs_the_main_job(own, scratch, wheel):
    assert_installs_in_a_virtualenv(own, scratch, wheel)


@pytest.mark.long
def test_an_install_from_git_runs_the_main_job(own, scratch, source):
    repository = shutil.copytree(source, scratch / "repository")
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *arguments, cwd=repository)
    assert_installs_in_a_virtualenv(own, scratch, f"git+file://{repository}")


@pytest.mark.engines
@pytest.mark.parametrize("version", [pytest.param("", id="newest"), pytest.param("=3.11", marks=pytest.mark.long)])
def test_a_conda_python_runs_the_main_job_and_gives_base_its_data(own, scratch, wheel, version):
    python = conda_python(scratch / "conda", version)
    run(python, "-m", "pip", "install", "--constraint", CONSTRAINTS, wheel)
    assert run(python, "-P", REPO / "tests/support/missing_names.py") == ""
    assert_runs_the_main_job(own, scratch, python.with_name("sandyard"))
    with own.client.create() as box:
        box.files.write("data.py", CONDA_DATA)
        with box.fork() as twin:  # which packs and unpacks a layer with that Python's tarfile
            assert twin.exec(["python3", "data.py"], check=True).stdout == "True JST\n"


@pytest.mark.long
@pytest.mark.engines
@pytest.mark.parametrize("command", ["uv tool install", "pipx install"])
def test_a_tool_installer_gives_a_sandyard_whose_base_has_pip(own, scratch, wheel, command):
    tool, *arguments = command.split()
    python, programs = conda_python(scratch / "conda"), scratch / "programs"
    run(python, "-m", "pip", "install", tool)
    places = {"UV_TOOL_DIR": scratch / "tools", "UV_CACHE_DIR": scratch / "cache", "UV_TOOL_BIN_DIR": programs}
    places |= {"PIPX_HOME": scratch / "tools", "PIPX_BIN_DIR": programs, "PIPX_MAN_DIR": scratch / "man"}
    run(python.with_name(tool), *arguments, "--python", python, wheel, env=os.environ | places)
    assert_runs_the_main_job(own, scratch, programs / "sandyard")
    assert [check.ok for check in own.client.doctor().checks if check.name == "python"] == [True]
