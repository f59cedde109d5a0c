"""`sandyard mcp` over HTTP."""

import re
import subprocess
from contextlib import contextmanager

from support.harness import SANDYARD


@contextmanager
def listening(installation, *flags):
    """Gives its URL and its token, and ends it with a signal."""
    argv = [*SANDYARD, "mcp", "--listen", ":0", *map(str, flags)]
    with subprocess.Popen(argv, env=installation.env, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"(http\S+), .* (\S+)$", server.stderr.readline()).groups()
        finally:
            server.terminate()
