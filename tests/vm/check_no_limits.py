"""What holds where no cgroup is delegated: the lack of limits is said, and never passed over."""

import subprocess

import pytest

from sandyard import Client, ErrorCode, SandyardError
from sandyard.model.capabilities import Check
from sandyard.model.sandbox import Limits
from sandyard.model.units import GIB, MIB


def test_doctor_says_how_to_get_limits(doctor: dict[str, Check]) -> None:
    check = doctor["local: limits"]
    assert (check.ok, check.required) == (False, False)
    assert "Delegate=yes" in (check.remedy or "")


def test_no_limit_is_reported_and_memory_is_watched(client: Client) -> None:
    with client.create() as box:
        assert box.info().limits == Limits(watched_memory=2 * GIB)


def test_a_stated_limit_is_refused(client: Client) -> None:
    with pytest.raises(SandyardError) as refusal:
        client.create(memory="128M")
    assert refusal.value.code == ErrorCode.UNSUPPORTED


def test_a_best_effort_limit_is_accepted_and_reported_as_watched(client: Client) -> None:
    with client.create(memory="128M", limits="best_effort") as box:
        assert box.info().limits == Limits(watched_memory=128 * MIB)
        assert box.exec(["true"]).ok


def test_the_remedy_brings_limits(client: Client, doctor: dict[str, Check]) -> None:
    subprocess.run(doctor["local: limits"].remedy or "false", shell=True, check=True)
    with client.create(memory="128M", cpus=0.5, max_processes=32) as box:
        assert box.info().limits == Limits(cpus=0.5, memory=128 * MIB, max_processes=32)
