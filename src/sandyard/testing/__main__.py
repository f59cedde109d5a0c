"""Runs the suite under pytest. Its options are in `plugin`, and all of pytest's work too."""

import sys
from pathlib import Path

try:
    import pytest
except ImportError:
    sys.exit("the conformance suite needs the extra `testing`: pip install '.[testing]'")

_HERE = Path(__file__).parent
_SETTINGS = "-c", str(_HERE / "pytest.ini"), "--rootdir", str(_HERE / "suite"), "--confcutdir", str(_HERE / "suite")

sys.exit(pytest.main([*_SETTINGS, "-p", "sandyard.testing.plugin", str(_HERE / "suite"), *sys.argv[1:]]))
