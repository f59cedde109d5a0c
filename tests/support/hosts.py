"""Runs commands on the kinds of host that `other_host.py` sets up."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from support.harness import REPO, SANDYARD

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can set up another kind of host")


def on_host(kind, scratch, *command):
    helper = [sys.executable, REPO / "tests/support/other_host.py", kind, scratch]
    return subprocess.run([*helper, *command], cwd=REPO, capture_output=True, text=True, timeout=900)


def sandyard_on(kind, scratch, *commands):
    """The envelope of each command."""
    sandyard = shlex.join(SANDYARD)
    script = "".join(f"{sandyard} -o json {command}; " for command in commands) + f"{sandyard} server stop >&2"
    done = on_host(kind, scratch, "/bin/sh", "-c", script)
    assert done.returncode == 0, done.stderr
    return map(json.loads, done.stdout.splitlines())


def failed_checks(envelope):
    return {check["name"]: check for check in envelope["data"]["checks"] if not check["ok"]}
