"""The conformance suite at E2B itself, at the cost of the account whose key is in `E2B_API_KEY`."""

import os

import pytest

from support.hosted import conforms, run_suite

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.environ.get("SANDYARD_LIVE_E2B") != "1", reason="it spends money; set SANDYARD_LIVE_E2B=1"),
]


@pytest.mark.timeout(3600)
def test_it_passes_the_conformance_suite_at_e2b(scratch):
    assert os.environ.get("E2B_API_KEY"), "set E2B_API_KEY"
    done = run_suite(scratch, '[backends.e2b]\ndriver = "e2b"\n', "", "e2b", "--yes", "--timeout=800")
    assert conforms(done) >= 80
