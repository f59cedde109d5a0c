import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from sandyard.integrations.skill import pages
from sandyard.version import __version__
from support.harness import REPO


@pytest.mark.parametrize("name", [name for name, text in pages().items() if "```sh" in text])
def test_its_commands_run_and_leave_nothing(shared, scratch, name):
    shutil.copytree(REPO / "examples/sales", scratch / "sales")
    env = shared.env | {
        "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
        "SANDYARD_TENANT": "skill",
    }
    script = (
        "".join(re.findall("```sh\n(.*?)```", pages()[name], re.S)) + 'test -z "$(sandyard list -o json | grep sbx-)"'
    )
    done = subprocess.run(["bash", "-exc", script], cwd=scratch / "sales", env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_it_is_installed_whole_and_a_changed_page_is_not_overwritten(own, scratch):
    home, folder = {"HOME": str(scratch)}, scratch / ".claude/skills/sandyard"
    assert own.cli("skill", "install", env=home).stdout == f"{folder}\n"
    text = (folder / "SKILL.md").read_text()
    assert yaml.safe_load(text.split("---")[1]).keys() == {"name", "description"}
    assert {*re.findall(r"\]\((.*?)\)", text)} == {
        f"references/{each.name}" for each in (folder / "references").iterdir()
    }
    (folder / "SKILL.md").write_text(text, newline="\r\n")
    assert own.cli("skill", "install", env=home).returncode == 0
    (folder / "SKILL.md").write_text(changed := text.replace("Pitfalls", "Mine"))
    refused = own.cli("skill", "install", env=home)
    assert (refused.returncode, "--force" in refused.stderr, (folder / "SKILL.md").read_text()) == (1, True, changed)
    assert own.cli("skill", "install", "--force", "--to", folder.parent).returncode == 0
    assert (folder / "SKILL.md").read_text() == text


def test_the_skill_names_the_version_that_it_ships_with():
    assert f"is for Sandyard {__version__}." in pages()["SKILL.md"]
