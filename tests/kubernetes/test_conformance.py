"""The conformance suite, under the role of deploy/kubernetes/rbac.yaml."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.suite import QUICK, SUITE, passed, skipped

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

# A test spends most of its time waiting for a pod to come and go, so the parts run side by side.
PARTS = [
    ["test_commands.py"],
    ["test_files.py", "test_terminals.py"],
    ["test_output.py", "test_lifecycle.py"],
]
WITH_VOLUMES = "test_stop_and_pause.py"


def test_it_conforms_with_and_without_volumes_and_leaves_nothing(cluster, scratch):
    plain, keeping = scratch / "plain.toml", scratch / "keeping.toml"
    plain.write_text(cluster.table())
    keeping.write_text(cluster.table(storage_class=cluster.add_volumes(8)))
    named = [WITH_VOLUMES, *(name for part in PARTS for name in part)]
    runs = [(plain, " or ".join(part)) for part in PARTS]
    runs += [(plain, f"not ({' or '.join(named)})"), (keeping, WITH_VOLUMES)]

    def run(config, chosen):
        command = [*SUITE, "--backend", "kubernetes", *QUICK, "-k", chosen]
        return subprocess.run(command, env=os.environ | {"SANDYARD_CONFIG": config}, capture_output=True, text=True)

    with ThreadPoolExecutor(len(runs)) as pool:
        results = list(pool.map(run, *zip(*runs, strict=True)))
    assert sum(map(passed, results)) > 100
    assert all(reason.startswith("the backend does not declare") for done in results for reason in skipped(done))
    assert not skipped(results[-1])
    assert (cluster.pods(), cluster.get("persistentvolumeclaims")["items"]) == ({}, [])
