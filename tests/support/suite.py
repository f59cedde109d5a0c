"""Runs the shipped conformance suite, as a driver's author would."""

import re
import sys

SUITE = [sys.executable, "-m", "sandyard.testing", "-q"]
QUICK = ["-m", "not heavy"]
QUICKER = ["-m", "not heavy and not slow"]  # where only the image or the host differs


def passed(done):
    assert done.returncode == 0, (done.stdout + done.stderr)[-20_000:]
    return int(re.search(r"(\d+) passed", done.stdout)[1])


def skipped(done):
    """The reasons."""
    return set(re.findall(r"^SKIPPED \S+ \S+ (.*)", done.stdout, re.MULTILINE))
