"""What holds where the server starts as the only process of a delegated cgroup."""

from pathlib import Path

from sandyard import Client


def test_the_server_moves_into_one_leaf_however_often_it_probes(client: Client, parent: Path) -> None:
    client.backends(refresh=True)
    leaf = parent / "sandyard-server"
    assert str(client.server_status().pid) in (leaf / "cgroup.procs").read_text().split()
    assert [path for path in leaf.iterdir() if path.is_dir()] == []


def test_no_more_memory_is_offered_than_the_service_has(client: Client, parent: Path) -> None:
    (backend,) = client.backends()
    assert backend.capabilities.max_limits.memory == int((parent / "memory.max").read_text())
