"""Runs the suite under pytest. Its options are in `plugin`, and all of pytest's work too."""

import sys
from pathlib import Path

try:
    import pytest
except ImportError:
    sys.exit("the conformance suite needs the extra `testing`: pip install 'sandyard[testing]'")

_HERE = Path(__file__).parent
_SETTINGS = "-c", str(_HERE / "pytest.ini"), "--rootdir", str(_HERE / "suite"), "--confcutdir", str(_HERE / "suite")

# Other packages' plug-ins could change what a test does, and some take seconds to load. `-p NAME` adds one.
_PLUGINS = "--disable-plugin-autoload", "-p", "timeout", "-p", "sandyard.testing.plugin"

sys.exit(pytest.main([*_SETTINGS, *_PLUGINS, str(_HERE / "suite"), *sys.argv[1:]]))
