"""Runs the examples in the docs."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from sandyard.server import config
from support.harness import REPO

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def blocks(language):
    found = [(page, code) for page in PAGES for code in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.S)]
    # Installing, and the scripts that run these tests, are tried elsewhere.
    return [
        pytest.param(code, id=page.name) for page, code in found if not re.search("pip install|scripts/|/run\n", code)
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(shared, code):
    done = subprocess.run([sys.executable, "-W", "error", "-c", code], cwd=REPO, env=shared.env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("code", blocks("sh"))
def test_a_shell_example_runs(own, code):
    if "curl" in code and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    path = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    done = subprocess.run(["bash", "-ec", code], cwd=REPO, env=own.env | path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert own.client.list() == []


@pytest.mark.parametrize("code", blocks("toml"))
def test_a_config_example_loads_and_the_one_of_defaults_holds_them(tmp_path, code):
    (tmp_path / "example").write_text(code)
    same = config.load(tmp_path / "example", required=True) == config.load(tmp_path / "none", required=False)
    assert same == code.startswith("[server]")


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
            headings = re.findall("^#+ (.*)", (page.parent / (target or page.name)).read_text(errors="replace"), re.M)
            assert anchor in {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings)}, (
                target
            )
