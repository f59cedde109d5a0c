"""What the listeners add to a request's ASGI scope, and their limits on a request's head."""

from sandyard.model.units import KIB

OWN_SOCKET = "sandyard.own_socket"  # whether it came over the home's socket
CONSOLE_ONLY = "sandyard.console_only"  # whether it came to the port that `sandyard console` opened
FROM_PEER = "sandyard.from_peer"  # whether another server has passed it on
SESSION = "sandyard.session"  # the console's session that it is made under, if any
CUT = "sandyard.cut"  # a function that cuts its connection

MAX_HEAD = 64 * KIB
HEAD_TIMEOUT = 10
