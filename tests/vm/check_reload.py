"""What holds where sandboxes lie among cgroups that systemd manages."""

import os
import subprocess

from sandyard import Client
from sandyard.model.units import MIB


def test_limits_outlast_a_reload_of_systemd(client: Client) -> None:
    manager = "--user" if os.geteuid() else "--system"
    with client.create(memory="128M", cpus=0.5, max_processes=32) as box:
        subprocess.run(["systemctl", manager, "daemon-reload"], check=True)
        # systemd sets its cgroups right after it answers, and before it starts another unit.
        subprocess.run(["systemd-run", manager, "--quiet", "--scope", "true"], check=True)
        seen = box.exec(["cat", "cpu.max", "memory.max", "pids.max"], cwd="/sys/fs/cgroup", check=True)
    assert seen.stdout.splitlines() == ["50000 100000", str(128 * MIB), "32"]
