"""Runs the examples in the docs, and checks as much as it can of those that cannot run here."""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from sandyard.cli.main import ROOT
from sandyard.documents.document import Document
from sandyard.model.request import SandboxRequest
from sandyard.server.control import config
from sandyard.tasks.spec import Task
from support.harness import REPO

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
SKILL = sorted((REPO / "src/sandyard/integrations/skill").rglob("*.md"))
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.S)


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


@pytest.mark.parametrize("code", blocks("yaml"))
def test_a_yaml_example_is_a_task_or_a_request(tmp_path, code):
    (tmp_path / "example").write_text(code)
    document = Document.read(tmp_path / "example", "example")
    document.validate(Task if "stages" in document.value else SandboxRequest, document.value)


@pytest.mark.parametrize("code", blocks("json"))
def test_a_json_example_loads_and_its_mcp_server_has_real_flags(code):
    for value in map(json.loads, re.split(r"\n(?=\{)", code)):
        for server in value.get("mcpServers", {}).values():
            assert not mistake_in(shlex.join(server["args"]))


def command_lines(text):
    """What follows each `sandyard` that is run. Within a sentence, a command with flags may leave that word out."""
    spans = [" ".join(span.split()) for span in re.findall("`([^`]+)`", FENCED.sub("", text))]
    fenced = [code.replace("\\\n", " ") for _, code in FENCED.findall(text)]
    run = r"(?:^|[|;&($]|--|sudo|\w=\S+ |/bin/) *sandyard (?=(.*))"
    yield from re.findall(run, "\n".join(spans + fenced), re.M)
    yield from (span for span in spans if " --" in span and span.split()[0] in ROOT.subcommands)


def mistake_in(line):
    lexer, command = shlex.shlex(line, posix=True, punctuation_chars=True), ROOT
    lexer.whitespace_split = True
    words = itertools.takewhile(lambda word: word not in ("--", "…") and not set(word) & set("|;&()<>"), lexer)
    for word in words:
        if re.match("--?[a-z]", word):
            flags = {name: each for each in command.parameters() for name in each.names}
            if not (flag := flags.get(word.partition("=")[0])):
                return word != "--help" and f"there is no flag {word}"
            if not (flag.type is bool or "=" in word):
                next(words, None)
        elif command.subcommands:
            if word not in command.subcommands:
                return f"there is no command {word}"
            command = command.subcommand(word)
    return None


@pytest.mark.parametrize("page", PAGES + SKILL, ids=lambda page: page.name)
def test_every_command_line_names_a_real_command_and_its_own_flags(page):
    assert {line: why for line in command_lines(page.read_text()) if (why := mistake_in(line))} == {}


def test_a_wrong_command_line_is_found_wherever_it_stands():
    text = """`sandyard lst`, `describe --all`, `sandyard exec a -- ls --any`, `kubectl -n sandyard get`
```console
$ id=$(sandyard create --name -x --no-such) && sudo A=b /opt/bin/sandyard key \\
  make
```"""
    found = [why.split()[-1] for why in map(mistake_in, command_lines(text)) if why]
    assert found == ["lst", "--no-such", "make", "--all"]


def test_the_page_of_the_command_line_names_every_command():
    rows = re.findall(r"^\| (`.*?) \|", (REPO / "docs/cli.md").read_text().partition("```")[0], re.M)
    parts = [set(re.findall(r"\w+", part)) for row in rows for part in row.split(";")]
    wanted = [{name, *ROOT.subcommand(name).subcommands} for name in ROOT.subcommands]
    assert [names for names in wanted if not any(names <= part for part in parts)] == []


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text())):
            headings = re.findall("^#+ (.*)", (page.parent / (target or page.name)).read_text(errors="replace"), re.M)
            assert anchor in {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings)}, (
                target
            )
