import pytest

from support.unattended import assert_results_survive_the_ttl

pytestmark = [pytest.mark.engines, pytest.mark.timeout(600)]


def test_an_exit_code_that_no_server_saw_survives_the_ttl(site):
    assert_results_survive_the_ttl(site, ttl=6, with_output=False)
