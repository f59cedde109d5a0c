"""Bohrium's own client accepts the stand-in's answers, and sends it what our driver does."""

import json
import os
import re
import subprocess
import sys

import pytest

from sandyard.model.request import SandboxRequest
from support.bohrium import BUILD, Bohrium, driving
from support.e2b import REST, WORK, provider
from support.harness import REPO

pytestmark = [pytest.mark.matrix, pytest.mark.long]

# It pins an old `e2b`, which its REST client does not need.
PACKAGES = ["lbg==4.0.0b74", "argcomplete", "colorama", "pyhumps", "tqdm"]
KEY = f"sandyard-{'b' * 20}"
DOCKERFILE = "FROM python:3.12\nRUN echo hello\n"


@pytest.fixture
def lbg(scratch):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", scratch / "lbg", *PACKAGES]
    subprocess.run(command, check=True)
    return scratch / "lbg"


def calls(front):
    """Bohrium's own calls and the create, each with its credentials, and without what differs between two runs."""
    found = set()
    for line, headers in front.requests:
        method, path, body = re.sub(r"sbx-[0-9a-f]+", "ID", line).split(" ", 2)
        if not re.match(f"{REST}/|{WORK}/(sandboxes$|image)", path):
            continue
        asked = json.loads(body or "{}")
        if path == f"{WORK}/sandboxes":  # the rest are fields of E2B's protocol, and our labels
            theirs = {name: value for name, value in asked["metadata"].items() if not name.startswith("sandyard.")}
            asked = {"templateID": asked["templateID"], "timeout": type(asked["timeout"]).__name__, "metadata": theirs}
        path = re.sub(r"/[0-9]+\b|\bpage=[0-9]+", "/N", path)
        found.add((method, path, json.dumps(asked, sort_keys=True), headers["X-API-KEY"], headers["X-PROJECT-ID"]))
    front.requests.clear()
    return found


@pytest.mark.timeout(300)
async def test_the_driver_and_lbg_make_the_same_calls(new_home, scratch, needs_users, lbg, monkeypatch):
    (dockerfile := scratch / "Dockerfile").write_text(DOCKERFILE)
    with provider(new_home, scratch / "provider") as served, Bohrium(served.port) as front:
        env = {"PYTHONPATH": str(lbg), "HOME": str(scratch), "HOSTED_TEST_KEY": served.secret}
        script = [sys.executable, "-P", REPO / "tests/support/bohrium_client.py", front.url, KEY, dockerfile]
        done = subprocess.run(script, env=env | {"PATH": os.environ["PATH"]}, capture_output=True, text=True)
        assert (done.returncode, "record not found" in done.stdout) == (0, True), done.stderr
        served.account.delete_all(everything=True)
        theirs = calls(front)

        monkeypatch.setenv("HOSTED_TEST_KEY", served.secret)
        front.jobs.clear()
        options = {"project_id": 7, "mount_user_storage": True, "share_subpath": "team"}
        async with driving(front, scratch, **options) as driver:
            instance = await driver.create("sbx_a", SandboxRequest(network="open", cpus=2, disk="40G"), None)
            await driver.provider_images.remove(KEY, await driver.provider_images.save(KEY, "sbx_a", instance))
            front.jobs.clear()
            front.spoil(BUILD, delivered=True)
            await driver.provider_images.remove(KEY, await driver.provider_images.build(KEY, DOCKERFILE, print))
            await driver.delete("sbx_a")
            await driver.billing.bill("sbx_a")
        ours = {call for call in calls(front) if KEY in call[1] or not call[1].endswith("/preparation")}
    assert (ours, len(ours)) == (theirs, 16)
