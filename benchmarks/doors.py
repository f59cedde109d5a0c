"""What the E2B API and `run_code` add to a plain command."""

import subprocess
import sys
import tempfile
import time

from e2b import Sandbox
from measuring import compare, timed

from sandyard import Client


def measure(url: str, key: str) -> None:
    theirs = {"api_url": url, "sandbox_url": url, "api_key": key, "domain": "e2b.invalid"}
    login_shell = ["/bin/bash", "-l", "-c", "true"]  # what their SDK asks for
    with Client(url, key) as client, client.create() as box, Sandbox.create(**theirs) as other:

        def first_of_theirs() -> float:
            start = time.perf_counter()
            with Sandbox.create(**theirs) as made:
                made.commands.run("true")
                return time.perf_counter() - start

        def first_of_ours() -> float:
            start = time.perf_counter()
            with client.create() as made:
                made.exec(login_shell)
                return time.perf_counter() - start

        compare("E2B's SDK, create to a first command, against ours", first_of_theirs, first_of_ours, count=50)
        compare(
            "E2B's SDK, a command, against ours",
            lambda: timed(lambda: other.commands.run("true")),
            lambda: timed(lambda: box.exec(login_shell)),
        )
        compare(
            "a cell, against python3 -c",
            lambda: timed(lambda: box.run_code("1")),
            lambda: timed(lambda: box.exec(["python3", "-c", "1"])),
            count=50,
        )


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home, Client(home=home) as admin:
        with open(f"{home}/config.toml", "w") as config:
            config.write("tenants.default.max_requests_per_second = 100000")
        command = ["env", f"SANDYARD_HOME={home}", sys.executable, "-m", "sandyard", "serve", "--listen", ":0"]
        with open(f"{home}/log", "w") as log, subprocess.Popen(command, stderr=log) as server:
            try:
                while not (url := admin.server_status().url):
                    time.sleep(0.1)
                measure(url, str(admin.keys.create(tenant="default").key))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
