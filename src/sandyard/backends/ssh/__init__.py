"""The `ssh` driver runs sandboxes in Linux namespaces on another machine."""

import warnings

# asyncssh names these as it loads, which would break up the server's log.
warnings.filterwarnings("ignore", "DSA is deprecated", module="asyncssh")
