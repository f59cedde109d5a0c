import os
import subprocess

import pytest

from support.suite import QUICK, QUICKER, SUITE, passed, skipped

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]


@pytest.mark.parametrize(("user", "selection"), [("root", QUICK), ("plain", QUICKER), ("ranged", QUICKER)])
def test_the_suite_passes_and_leaves_no_image(machine, scratch, user, selection):
    (scratch / "config.toml").write_text(machine.table(user=user))
    env = os.environ | {"SANDYARD_CONFIG": str(scratch / "config.toml")}
    before = machine.kept("*/layers/*/[0-9a-f]*", user)
    done = subprocess.run([*SUITE, "--backend", "far", *selection], env=env, capture_output=True, text=True)
    print(done.stdout)
    assert passed(done) > 80
    assert all(reason.startswith("the backend does not declare") for reason in skipped(done)), skipped(done)
    assert machine.kept("*/layers/*/[0-9a-f]*", user) == before
