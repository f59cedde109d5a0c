"""With this folder on PYTHONPATH, a server lives TEST_CLOCK_SHIFT seconds from now."""

import os
import time

_real, _shift = time.time, float(os.environ["TEST_CLOCK_SHIFT"])
time.time = lambda: _real() + _shift
