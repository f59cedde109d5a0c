import pytest

from support.unattended import assert_files_survive_a_restart, assert_results_survive_the_ttl, signal_launchers

pytestmark = [pytest.mark.engines, pytest.mark.timeout(600)]


@pytest.mark.long
def test_a_result_that_no_server_saw_survives_the_ttl(vms):
    assert_results_survive_the_ttl(vms, ttl=20)


def test_a_restart_of_the_host_stops_a_sandbox(vms):
    def restart(box):
        signal_launchers(f"/sandboxes/{box.id}")

    assert_files_survive_a_restart(vms, restart, loses_cache=True)
