import os

import pytest

from support.engines import run
from support.harness import REPO


@pytest.mark.vm
@pytest.mark.timeout(1000)
def test_every_set_up_passes_on_debians_own_kernel():
    run(REPO / "tests/vm/run", env=os.environ | {"VM_TIMEOUT": "900"}, errors="replace")
