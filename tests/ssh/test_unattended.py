import pytest

from support.unattended import assert_files_survive_a_restart, assert_results_survive_the_ttl, signal_launchers

pytestmark = pytest.mark.engines


def test_a_result_that_no_server_saw_survives_the_ttl(own, machine):
    own.configure(machine.table())
    assert_results_survive_the_ttl(own)


def test_a_restart_of_the_host_stops_a_sandbox(own, machine):
    own.configure(machine.table())
    assert_files_survive_a_restart(own, lambda box: signal_launchers(f"/sandboxes/{box.id}"))
