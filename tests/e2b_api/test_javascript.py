from pathlib import Path

import pytest

from support.engines import run
from support.node import node_path, packages_of

HERE = Path(__file__).parent / "js"


@pytest.mark.engines
@pytest.mark.timeout(600)
def test_the_javascript_sdks_work(account):
    variables = f"PATH={node_path()}", f"NODE_PATH={packages_of(HERE / 'package.json') / 'node_modules'}"
    assert "# pass 4" in run("env", *variables, "node", "--test-reporter=tap", HERE / "sdk.test.cjs")
