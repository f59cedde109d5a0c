"""Tests that /proc and /sys hide the host's details from a sandbox."""

import pytest

from sandyard import Sandbox
from sandyard.model.request import Isolation
from sandyard.testing.target import Target

# What Docker masks.
_FILES = "interrupts kcore keys latency_stats sched_debug timer_list timer_stats"
_FOLDERS = """/proc/acpi /proc/asound /proc/scsi /sys/firmware /sys/devices/virtual/powercap \\
    /sys/devices/system/cpu/cpu*/thermal_throttle"""


@pytest.mark.needs("linux")
def test_the_hosts_hardware_and_kernel_state_are_masked(target: Target, shell: Sandbox) -> None:
    target.need(target.can.isolation == Isolation.CONTAINER, "isolation on the host's kernel")
    target.need(target.can.placement == "private", "a host of your own")
    script = f"""
        cd /proc
        for file in {_FILES}; do if read -r line < $file; then echo $file; fi; done
        for folder in {_FOLDERS}; do for entry in $folder/*; do if test -e $entry; then echo $entry; fi; done; done
    """
    assert shell.exec(script, check=True).stdout == ""
