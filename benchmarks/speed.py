"""The headline figures: `local` through the public SDK, in turns with raw Docker and llm-sandbox on bubblewrap.

benchmarks/speed.py [starts] [commands] [burst] [cli] [large] [trees] [density] [soak]
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import holding
import moving
from measuring import await_pools, first_command, race, timed, verdict
from peers import SMALL_IMAGE, Engine, RawDocker, bubblewrap, bubblewrap_start, busybox_root, running_engine

from sandyard import Client, Sandbox

BURST = 100
SANDYARD = Path(sys.executable).with_name("sandyard")
# Every request meets a policy and quotas, as on a shared server.
RULES = """
backends.local.driver = "local"
policy = { max_ttl = "12h", min_isolation = "container" }
tenants.default = { max_sandboxes = 2000, max_memory = "8T", max_runtime = "100000h" }
"""
POOL = 'pools.warm = { size = 2, memory = "1G" }\n'


def starts(client: Client, raw: RawDocker) -> None:
    contenders = {
        "cold": lambda: first_command(client),
        "llm-sandbox": bubblewrap_start,
        "from a pool": lambda: first_command(client, pool="warm", memory="1G"),
        "Docker": lambda: raw.first_command(SMALL_IMAGE),
    }
    found = race("create to the end of a first command", contenders, 100)
    found.ratio("cold", "Docker", 1 / 15)
    found.ratio("cold", "llm-sandbox", 1)
    found.ratio("from a pool", "Docker", 1 / 30)


def commands(client: Client, raw: RawDocker) -> None:
    container = raw.start(SMALL_IMAGE)
    with client.create() as box, bubblewrap() as session:
        assert session.execute_command("true").exit_code == 0
        contenders = {
            "ours": lambda: timed(lambda: box.exec(["true"], check=True)),
            "llm-sandbox": lambda: timed(lambda: session.execute_command("true")),
            "Docker": lambda: timed(lambda: raw.run_true(container)),
        }
        found = race("a command's round trip", contenders)
    raw.remove(container)
    found.ratio("ours", "Docker", 1 / 12)
    found.ratio("ours", "llm-sandbox")


def burst(client: Client, engine: Engine) -> None:
    """A failure of any one ends the run."""

    def ours(_: int) -> Sandbox:
        (box := client.create()).exec(["true"], check=True)
        return box

    def theirs(_: int) -> str:
        (raw := RawDocker(engine)).run_true(container := raw.start(SMALL_IMAGE))
        return container

    def at_once(start, end) -> float:
        with ThreadPoolExecutor(BURST) as callers:
            began = time.perf_counter()
            made = [*callers.map(start, range(BURST))]
            took = time.perf_counter() - began
        for each in made:  # Docker 20.10 can hang when all are removed at once
            end(each)
        time.sleep(2)  # the kernel frees namespaces in the background
        return took

    contenders = {
        "ours": lambda: at_once(ours, Sandbox.delete),
        "Docker": lambda: at_once(theirs, lambda container: RawDocker(engine).remove(container)),
    }
    race(f"{BURST} creates and first commands at once", contenders, 3, warm_up=0).ratio("ours", "Docker", 1 / 10)


def cli(client: Client, home: Path) -> None:
    def call(home: Path, *command: object) -> float:
        env = os.environ | {"SANDYARD_HOME": str(home)}
        return timed(
            lambda: subprocess.run([*map(str, command)], env=env, check=True, input=b"hi", capture_output=True)
        )

    venv.create(bare := home.with_name("bare"), symlinks=True)  # so it has no package's path file to read

    def first_run() -> float:
        took = call(empty := home.with_name("empty"), SANDYARD, "run", "--", "true")
        Client(home=empty).stop_server()
        shutil.rmtree(empty)
        return took

    flags = "-o", "json", "--env", "A=b", "--timeout", "9", "--cwd", "/tmp", "--user", "root"
    with client.create(ttl="1h") as box:  # with a ttl, `--timeout` is compared with it
        contenders = {
            "exec": lambda: call(home, SANDYARD, "exec", box.id, "--", "true"),
            "exec, with flags": lambda: call(home, SANDYARD, "exec", box.id, *flags, "--", "true"),
            "exec, flags and stdin": lambda: call(home, SANDYARD, "exec", box.id, *flags, "--stdin", "--", "cat"),
            "python -c pass": lambda: call(home, bare / "bin/python", "-c", "pass"),
        }
        found = race("the command line, with the server up", contenders, 40, warm_up=2)
    for name in ("exec", "exec, with flags", "exec, flags and stdin"):
        found.ratio(name, "python -c pass", 5)
    seconds = race("in an empty home", {"the first run": first_run}, 5, warm_up=0)["the first run"]
    print(f"  {seconds:.2f} s {verdict(seconds, most=2.5)}")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that it cleans up
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, running_engine("docker", folder := Path(name)) as engine:
        (home := folder / "home").mkdir()
        (home / "config.toml").write_text(RULES + POOL)
        (folder / "small.tar").write_bytes(busybox_root())
        engine.docker("import", folder / "small.tar", SMALL_IMAGE)
        client, raw = Client(home=home), RawDocker(engine)
        parts = {
            "starts": lambda: starts(client, raw),
            "commands": lambda: commands(client, raw),
            "burst": lambda: burst(client, engine),
            "cli": lambda: cli(client, home),
            "large": lambda: moving.large(client, folder),
            "trees": lambda: moving.trees(client, folder),
            "density": lambda: holding.density(folder, RULES),
            "streams": lambda: holding.streams(folder),
            "soak": lambda: holding.soak(client, home),
        }
        try:
            for part in [parts[wanted] for wanted in sys.argv[1:] or parts]:
                await_pools(client)
                part()
                sys.stdout.flush()
        finally:
            client.delete_all(everything=True)
            client.stop_server()


if __name__ == "__main__":
    main()
