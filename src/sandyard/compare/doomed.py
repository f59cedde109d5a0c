"""The client that gets killed. It reads its orders from stdin, and prints its sandbox's ID once its task runs."""

import json
import sys

from sandyard.client._sync.client import Client
from sandyard.model.errors import SandyardError


def main() -> None:
    orders = json.load(sys.stdin)
    try:
        with Client(**orders["server"]) as client, client.create(confirm=orders["confirm"], **orders["request"]) as box:
            for chunk in box.spawn(orders["command"]).stream():
                if chunk.stream == "stdout":
                    print(box.id, flush=True)
    except SandyardError as error:
        sys.exit(error.message)


if __name__ == "__main__":
    main()
