"""`python -m sandyard.backends.cloudflare FOLDER` writes out the bridge Worker, for wrangler to deploy."""

import shutil
import sys
from pathlib import Path

if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
    sys.exit("usage: python -m sandyard.backends.cloudflare FOLDER")
try:
    print(shutil.copytree(Path(__file__).parent / "worker", sys.argv[1]))
except OSError as error:
    sys.exit(f"{sys.argv[1]}: {error.strerror or error}; name a folder that is not there yet")
