"""What works in every set-up."""

import os
from collections.abc import Iterator

import pytest

from sandyard import Client, Sandbox
from sandyard.model.capabilities import Check

ID_MODES = {
    "private": "user IDs of its own",
    "subordinate": "its other users are this account's subordinate IDs",
    "single": "root is a sandbox's only user",
}


@pytest.fixture(scope="module")
def box(client: Client) -> Iterator[Sandbox]:
    with client.create() as box:
        yield box


def test_doctor_finds_that_sandboxes_work(doctor: dict[str, Check]) -> None:
    varying = "local: limits", "local: users"
    assert [check for check in doctor.values() if not check.ok and check.name not in varying] == []


def test_the_best_id_mode_is_chosen(
    doctor: dict[str, Check], pytestconfig: pytest.Config, capsys: pytest.CaptureFixture[str]
) -> None:
    detail = doctor["local: users"].detail
    with capsys.disabled():
        print(f"({detail})", end=" ")
    assert ID_MODES[pytestconfig.getoption("ids")] in detail


def test_a_command_gives_its_output_and_exit_code(box: Sandbox) -> None:
    result = box.exec("id -u; echo problem >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == ("0\n", "problem\n", 3)


def test_a_file_survives_a_round_trip_through_a_command(box: Sandbox) -> None:
    data = os.urandom(200_000)
    box.files.write("original", data)
    box.exec(["cp", "original", "copy"], check=True)
    assert box.files.read("copy") == data


def test_a_disk_fills_and_as_root_grows(client: Client, pytestconfig: pytest.Config) -> None:
    """Root has CAP_SYS_RESOURCE here, so the file system itself is resized."""
    with client.create(disk="32M") as box:
        assert "No space left" in box.exec("fallocate -l 40M large").stderr
        if pytestconfig.getoption("ids") == "private":
            assert box.storage.resize("96M").status == "ready"
            size = box.exec("fallocate -l 70M large && df --output=size -m / | tail -1", check=True).stdout
            assert 80 < int(size) <= 96
