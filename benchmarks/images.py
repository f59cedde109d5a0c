"""Images on `local`, and commands on the `docker` driver, side by side with the raw Engine API."""

import os
import tempfile
from pathlib import Path

from measuring import compare, first_command, race, timed
from peers import RawDocker, busybox_root, debian_root, run, running_engine

from sandyard import Client

ROUNDS = 50
CONFIG = """
pools.warm = { size = 1, backend = "docker", memory = "1G" }
backends.local.driver = "local"
"""


def starts(client: Client, raw: RawDocker, image: str) -> None:
    compare(
        f"create to the end of a first command on local, {image}",
        lambda: first_command(client, image=image, backend="local"),
        lambda: raw.first_command(image),
        0.1,
        ROUNDS,
    )


def starts_on_docker(client: Client, raw: RawDocker) -> None:
    contenders = {
        "from a pool": lambda: first_command(client, pool="warm", backend="docker", memory="1G"),
        "cold": lambda: first_command(client, backend="docker"),
        "raw Docker": lambda: raw.first_command("localhost/base:1"),
    }
    found = race("create to the end of a first command on docker", contenders, ROUNDS)
    for name in ("from a pool", "cold"):
        found.ratio(name, "raw Docker")


def round_trips(client: Client, raw: RawDocker) -> None:
    container = raw.start("localhost/base:1")
    with client.create(backend="docker") as box:
        compare(
            "a command's round trip on docker",
            lambda: timed(lambda: box.exec(["true"], check=True)),
            lambda: timed(lambda: raw.run_true(container)),
            0.2,
        )
    raw.remove(container)


def roots(folder: Path) -> dict[str, Path]:
    (folder / "small.tar").write_bytes(busybox_root())
    with (folder / "weights").open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(1024))
    run("cp", debian_root(), folder / "large.tar")
    run("tar", "-rf", folder / "large.tar", "-C", folder, "--remove-files", "weights")
    return {"busybox:2mb": folder / "small.tar", "debian:1gb": folder / "large.tar"}


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, running_engine("docker", folder := Path(name)) as engine:
        (folder / "home").mkdir()
        (folder / "home/config.toml").write_text(CONFIG + engine.table())
        with Client(home=folder / "home") as client:
            try:
                images = roots(folder)
                for image, root in images.items():
                    client.images.import_(root, image)
                    engine.docker("import", root, image)
                os.sync()
                for image in images:
                    starts(client, RawDocker(engine), image)
                starts_on_docker(client, RawDocker(engine))
                round_trips(client, RawDocker(engine))
            finally:
                client.stop_server()


if __name__ == "__main__":
    main()
