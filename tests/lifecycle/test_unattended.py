"""Results and files outlive what happens while no server runs."""

import signal

import pytest

from support.unattended import assert_files_survive_a_restart, assert_results_survive_the_ttl, signal_launchers


@pytest.mark.parametrize("backend", ["local", "host", pytest.param("docker", marks=pytest.mark.engines)])
def test_a_result_that_no_server_saw_survives_the_ttl(own, request, backend):
    engine = request.getfixturevalue("docker") if backend == "docker" else None
    own.configure(engine.table() if engine else f'[backends.only]\ndriver = "{backend}"')
    assert_results_survive_the_ttl(own, **{"isolation": "none"} if backend == "host" else {})


@pytest.mark.parametrize(
    ("number", "on_expiry"), [(signal.SIGKILL, "delete"), (signal.SIGKILL, "stop"), (signal.SIGTERM, "delete")]
)
def test_a_crash_or_a_shutdown_of_the_machine_stops_a_sandbox(own, number, on_expiry):
    assert_files_survive_a_restart(own, lambda _: signal_launchers(own.home, number), on_expiry=on_expiry)


@pytest.mark.engines
def test_a_container_that_its_engine_ended_is_stopped(own, docker):
    own.configure(docker.table())
    assert_files_survive_a_restart(own, lambda box: docker.docker("kill", f"sandyard-{box.id}"))
