import os

import pytest

from support.engines import run
from support.harness import REPO


@pytest.mark.vm
@pytest.mark.timeout(1000)
@pytest.mark.parametrize(
    "set_ups", ["root undelegated", pytest.param("root_service desktop delegated_service", marks=pytest.mark.long)]
)
def test_each_set_up_passes_on_debians_own_kernel(set_ups):
    run(REPO / "tests/vm/run", *set_ups.split(), env=os.environ | {"VM_TIMEOUT": "900"}, errors="replace")
