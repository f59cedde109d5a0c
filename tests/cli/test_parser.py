"""The syntax of a command line, its help and its completion."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from sandyard.cli.main import ROOT
from sandyard.cli.parser import UsageError
from sandyard.cli.usage import complete, help_text
from support.harness import SANDYARD
from support.surfaces import commands_below

COMMANDS = dict(commands_below(ROOT))


def parsed(name, line):
    return COMMANDS[f"sandyard {name}"].parse(shlex.split(line))[0]


@pytest.mark.parametrize(
    ("name", "line", "expected"),
    [
        ("exec", "dev --timeout 9 -- git log -- -h", {"sandbox": "dev", "argv": ["git", "log", "--", "-h"]}),
        ("exec", "--cwd=/a=b dev ls -u root x", {"cwd": "/a=b", "user": "root", "argv": ["ls", "x"]}),
        ("exec", "dev -c --help --cwd -- -uroot", {"script": "--help", "cwd": "--", "user": "root", "argv": None}),
        ("exec", "dev -ideA=1 --env B=2", {"stdin": True, "background": True, "env": ["A=1", "B=2"]}),
        ("exec", "dev --cwd a --cwd= -ojson", {"cwd": "", "output": "json", "stdin": False}),
        ("create", "--wait --no-wait --cpus .5", {"wait": False, "cpus": 0.5, "template_name": None}),
        ("image import", "-", {"file": "-", "name": None}),
    ],
)
def test_options_and_arguments_mix_as_in_gnu_programs(name, line, expected):
    assert parsed(name, line).items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("exec", "", "missing argument 'SANDBOX'"),
        ("exec", "dev --time 3", "no such option: --time"),
        ("exec", "dev --cwd", "option '--cwd' requires an argument"),
        ("exec", "dev --stdin=no", "does not take a value"),
        ("exec", "dev -i-", "no such option: -i-"),
        ("exec", "dev -o yaml", "'yaml' is not one of 'text', 'json'"),
        ("stop", "a b", "unexpected extra arguments (b)"),
        ("image build", ".", "missing option '--tag'"),
        ("port close", "dev 65536", "more than 65535"),
        ("port close", "dev 0", "less than 1"),
        ("port close", "dev http", "not a whole number"),
    ],
)
def test_a_mistake_is_named(name, line, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parsed(name, line)


def test_a_variable_supplies_an_option_that_is_not_given(monkeypatch):
    monkeypatch.setenv("SANDYARD_DATABASE", "a")
    assert [parsed("serve", line)["database"] for line in ("", "--database b")] == ["a", "b"]


def test_no_command_declares_a_name_twice_and_its_help_has_them_all():
    for path, command in COMMANDS.items():
        parameters = command.parameters()
        flags = [name for each in parameters if not each.spec.hidden for name in each.names]
        assert (len({*flags}), len({each.name for each in parameters})) == (len(flags), len(parameters)), path
        assert {*flags, *command.subcommands} <= {*re.findall(r"[\w-]+", help_text(command, path))}, path


@pytest.mark.parametrize(
    ("shell", "line", "answer"),
    [
        ("zsh", "sandyard files re", "compadd -- read remove\n"),
        ("zsh", "sandyard exec dev -- -", "_files\n"),
        ("fish", "sandyard list -o ", "text\njson\n"),
        ("powershell", "sandyard pro", "process::: \n"),
    ],
)
def test_each_shell_gets_completions_in_its_own_format(monkeypatch, capsys, shell, line, answer):
    monkeypatch.setenv("_TYPER_COMPLETE_ARGS", line)
    assert (complete(ROOT, f"complete_{shell}"), capsys.readouterr().out) == (0, answer)


def test_completion_is_installed_once_and_works_in_bash(tmp_path):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    env = os.environ | {"HOME": str(tmp_path), "SHELL": "/bin/bash", "PATH": path}
    for _ in range(2):
        subprocess.run([*SANDYARD, "--install-completion"], env=env, check=True)
    assert (tmp_path / ".bashrc").read_text().count("complete -o") == 1
    script = '. ~/.bashrc; COMP_WORDS=(sandyard server ""); COMP_CWORD=2; _sandyard sandyard; echo "${COMPREPLY[*]}"'
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == "status start stop forget\n"
