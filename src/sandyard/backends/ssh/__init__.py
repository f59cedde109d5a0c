"""Namespaces on another machine, reached over SSH."""

import warnings

# asyncssh names these as it loads, which would break up the server's log.
warnings.filterwarnings("ignore", "DSA is deprecated", module="asyncssh")
