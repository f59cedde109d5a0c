"""Debian's Chromium, kept off the network."""

import shutil
from contextlib import contextmanager

from support.engines import apt_install

FLAGS = [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def install():
    if not shutil.which("chromium"):
        apt_install("chromium")


@contextmanager
def running_chromium():
    """While it runs, so does an event loop in this thread, and no async test can."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
