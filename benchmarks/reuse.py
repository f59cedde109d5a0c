"""What starting from a snapshot, a template or a dataset adds, and a cached rebuild. It needs a static BusyBox."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from measuring import compare, timed

from sandyard import Client

FILL = "for d in $(seq 100); do mkdir $d; for f in $(seq 200); do echo $d $f > $d/$f; done; done"
FILL += "; head -c 1G /dev/urandom > large"
DOCKERFILE = """FROM scratch AS tools
COPY busybox /bin/busybox
RUN ["/bin/busybox", "--install", "/bin"]
FROM tools
WORKDIR /app
COPY src src
RUN cat src/* > all
RUN sha256sum all > sum
"""


def starts(client: Client) -> None:
    def start(**request: str) -> float:
        made = []
        seconds = timed(lambda: made.append(client.create(**request)) or made[0].exec(["true"], check=True))
        made[0].delete()
        return seconds

    with client.create() as box:
        small = box.snapshot().id
        box.exec(FILL, check=True)
        print(f"a snapshot of 1 GiB and 20,000 files takes {timed(lambda: box.snapshot('large')):.1f} s")
    client.templates.create("large", snapshot="large", memory="1G")
    for title, request in [
        ("an empty snapshot", {"snapshot": small}),
        ("that snapshot", {"snapshot": "large"}),
        ("a template of it", {"template": "large"}),
    ]:
        compare(f"from {title}, against a plain create", partial(start, **request), start, 1.5)

    for name, script in (("small", "echo > one"), ("large", FILL)):
        client.datasets.create(name)
        box = client.create(datasets=f"{name}:/data:write:none")
        box.exec(script, cwd="/data", check=True)
        print(f"the {name} commit takes {timed(partial(box.delete, commit=True)):.1f} s")
    compare(
        "reading the large dataset, against the small",
        *(partial(start, datasets=f"{name}:/data:read") for name in ("large", "small")),
        1.1,
    )


def rebuild(folder: Path) -> None:
    (folder / "src").mkdir(parents=True)
    shutil.copy(shutil.which("busybox") or sys.exit("This needs BusyBox: sudo apt install busybox-static"), folder)
    (folder / "Dockerfile").write_text(DOCKERFILE)
    for number in range(200):
        (folder / "src" / str(number)).write_bytes(os.urandom(10_000))
    command = [sys.executable, "-m", "sandyard", "image", "build", folder, "--tag", "app:1"]
    first, *later = (timed(partial(subprocess.run, command, check=True, capture_output=True)) for _ in range(21))
    print(f"a cached rebuild: {statistics.median(later):.2f} s against {first:.2f} s for the first (target: under 1)")


with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
    os.environ["SANDYARD_HOME"] = f"{scratch}/home"
    os.environ.pop("SANDYARD_URL", None)
    with Client() as shared:
        try:
            shared.server_status(start=True)
            rebuild(Path(scratch, "app"))
            starts(shared)
        finally:
            shared.delete_all(everything=True)
            shared.stop_server()
