"""The client that a check kills. It reads a request from stdin, and prints the sandbox's ID once its task runs."""

import json
import sys

from sandyard.client._sync.client import Client
from sandyard.model.errors import SandyardError

if __name__ == "__main__":
    job = json.load(sys.stdin)
    try:
        with Client(**job["server"]) as client, client.create(confirm=job["confirm"], **job["request"]) as box:
            for chunk in box.spawn(job["command"]).stream():
                if chunk.stream == "stdout":
                    print(box.id, flush=True)
    except SandyardError as error:
        sys.exit(error.message)
