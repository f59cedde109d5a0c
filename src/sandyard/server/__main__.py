"""How a client starts the private server: `python -m sandyard.server`."""

from sandyard.server.daemon.detach import run_detached

run_detached()
