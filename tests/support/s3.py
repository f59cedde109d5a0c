"""SeaweedFS from conda-forge, on loopback, as a real S3-compatible store that checks signatures."""

import json
import shutil
import subprocess
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import filelock
import httpx2
import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from sandyard.testing.target import eventually
from support.engines import run
from support.harness import REPO, free_port

KEY, SECRET = "tester", "not-a-real-secret"


def _program():
    prefix = REPO / ".venv/engine-cache/seaweedfs"
    with filelock.FileLock(REPO / ".venv/seaweedfs.lock"):
        if not shutil.which("weed") and not (prefix / "bin/weed").exists():
            if not shutil.which("micromamba"):
                pytest.skip("SeaweedFS is needed: install `weed`, or micromamba, which fetches it")
            run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "seaweedfs")
    return shutil.which("weed") or prefix / "bin/weed"


@contextmanager
def s3_store(folder):
    folder.mkdir()
    user = {
        "name": KEY,
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = [
        _program(),
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={folder}",
        "-s3.config=users.json",
    ]
    command += [
        "-master.volumeSizeLimitMB=64",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        *(f"-{key}={port}" for key, port in ports.items()),
    ]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    config = {"endpoint": url, "access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
    store = S3Store("datasets", config=config, client_options={"allow_http": True}, retry_config={"max_retries": 0})

    def is_up():
        assert server.poll() is None, (folder / "log").read_text()[-3000:]
        with suppress(httpx2.HTTPError, BaseError, OSError):
            httpx2.post(f"http://127.0.0.1:{ports['filer.port']}/buckets/datasets/", trust_env=False)
            store.put("ready", b"")
            return True
        return False

    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            eventually(is_up, 60)
            yield SimpleNamespace(
                url=url,
                bucket="datasets",
                login={"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET},
                size=lambda: sum(item["size"] for batch in store.list() for item in batch),
            )
        finally:
            server.kill()
