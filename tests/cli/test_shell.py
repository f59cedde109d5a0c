"""`sandyard shell`, on a real terminal."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
from contextlib import contextmanager

import pytest

from sandyard.testing.target import commands_in, eventually
from support.harness import SANDYARD


class Screen:
    def __init__(self):
        self.master, self.slave = pty.openpty()
        self.shown = ""
        self.resize(30, 100)

    def resize(self, rows, cols):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, cols, 0, 0))

    def type(self, text):
        os.write(self.master, text.encode())

    def shows(self, pattern):
        while select.select([self.master], [], [], 0)[0]:
            self.shown += os.read(self.master, 65536).decode(errors="replace")
        return re.search(pattern, self.shown)

    def expect(self, pattern):
        return eventually(lambda: self.shows(pattern))


@contextmanager
def shell(installation, *arguments):
    screen = Screen()
    before, streams = termios.tcgetattr(screen.slave), dict.fromkeys(("stdin", "stdout", "stderr"), screen.slave)
    env = {name: value for name, value in installation.env.items() if name not in ("LINES", "COLUMNS")}
    with subprocess.Popen(["setsid", "--ctty", *SANDYARD, "shell", *arguments], env=env, **streams) as screen.cli:
        try:
            yield screen
            screen.cli.wait(30)
            assert termios.tcgetattr(screen.master) == before
        finally:
            screen.cli.kill()
    os.close(screen.master)
    os.close(screen.slave)


def test_resize_ctrl_c_detach_and_reattach(shared, box):
    with shell(shared, box.id) as screen:
        screen.expect(r"[#$] $")
        screen.type("stty size; word=$((6 * 7)); sleep 912\r")
        screen.expect("30 100")
        eventually(lambda: "sleep 912" in commands_in(box))
        screen.type("\x03")
        eventually(lambda: "sleep 912" not in commands_in(box))
        screen.resize(40, 120)
        screen.type("until stty size | grep '^40'; do sleep 0.05; done\r")
        screen.expect("40 120")
        screen.type("\x1d")
        way_back = screen.expect(r"still open: sandyard shell (\S+) (\S+)\r")
    assert (screen.cli.returncode, box.process(way_back[2]).latest.status) == (0, "running")
    with shell(shared, box.id, "--attach") as screen:
        screen.expect("40 120")
        screen.type("echo is $word $(stty size); exit 5\r")
        screen.expect("is 42 30 100")
    assert screen.cli.returncode == 5


@pytest.mark.usefixtures("needs_users")
def test_a_terminal_keeps_its_user(shared, box):
    terminal = box.shell(user="user")
    assert "keeps the user" in shared.cli("shell", box.id, terminal.id, "--user", "root").stderr
    assert "I am user" in shared.cli("shell", box.id, terminal.id, input="echo I am $(id -un); exit\n").stdout


def test_the_end_of_piped_input_is_ctrl_d(shared, box):
    done = shared.cli("shell", box.id, "-c", "wc -l; exit 3", input="a\nb\nc")
    assert (done.returncode, done.stdout.split()[-1]) == (3, "c2")
    open_one = box.shell("sleep 1; timeout --foreground 1 cat")
    assert shared.cli("shell", box.id, open_one.id).returncode == 124


def test_a_sandbox_that_ends_under_a_terminal_is_no_success(shared, box):
    with shell(shared, box.id) as screen:
        screen.expect(r"[#$] $")
        box.stop()
        screen.expect("stopped")
    assert screen.cli.returncode == 125


def test_detaching_works_while_the_terminal_takes_no_input(shared, box):
    with shell(shared, box.id, "-c", "stty -icanon -echo; echo deaf; sleep 600") as screen:
        screen.expect("deaf")
        screen.type("x" * 200_000 + "\x1d")
        screen.expect("still open")
