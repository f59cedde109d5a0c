"""Accepts counts only if they are the published ones."""

import json
import sys
from pathlib import Path

KNOWN = [0, 4, 25, 168, 1229, 9592, 78498, 664579, 5761455, 50847534, 455052511]

for path in sys.argv[1:]:
    found = json.loads(Path(path).read_text())
    if found["primes"] != KNOWN[found["power"]]:
        sys.exit(f"{path}: there are {KNOWN[found['power']]} primes, not {found['primes']}")
print(f"{len(sys.argv) - 1} counts are right")
