import os
import subprocess

import pytest

from support.suite import QUICK, QUICKER, SUITE, passed, skipped

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

BY_ACCOUNT = [*QUICKER, "-k", "capabilities or images or network or stop or user or terminal"]  # what it bears on


@pytest.mark.parametrize(
    ("user", "selection", "least"),
    [("root", QUICK, 110), ("plain", BY_ACCOUNT, 25), ("ranged", BY_ACCOUNT, 25)],
    ids=["root", "plain", "ranged"],
)
def test_the_suite_passes_and_leaves_no_image(machine, scratch, user, selection, least):
    (scratch / "config.toml").write_text(machine.table(user=user))
    env = os.environ | {"SANDYARD_CONFIG": str(scratch / "config.toml")}
    before = machine.kept("*/layers/*/[0-9a-f]*", user)
    done = subprocess.run([*SUITE, "--backend", "far", *selection], env=env, capture_output=True, text=True)
    assert passed(done) > least
    assert all(reason.startswith("the backend does not declare") for reason in skipped(done)), skipped(done)
    lacks = [f"the backend does not declare {what}" in skipped(done) for what in ("a memory limit", "other users")]
    assert lacks == [user != "root", user == "plain"]
    assert machine.kept("*/layers/*/[0-9a-f]*", user) == before
