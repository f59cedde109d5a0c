import os
import subprocess

import pytest

from support.suite import QUICK, SUITE, passed, skipped


@pytest.mark.engines
@pytest.mark.timeout(900)
def test_the_suite_passes_in_emulated_machines(kernel, table, busybox, scratch):
    (scratch / "config.toml").write_text(table(kernel=kernel))
    command = [*SUITE, "--backend", "vm", "--image-file", busybox, *QUICK]
    env = os.environ | {"SANDYARD_CONFIG": str(scratch / "config.toml")}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert passed(done) > 110
    lacking = "an open network with no gateway", "GPUs", "a small limit on sandboxes", "snapshots", "mounts"
    lacking += ("isolation on the host's kernel",)
    assert skipped(done) == {f"the backend does not declare {what}" for what in lacking}
