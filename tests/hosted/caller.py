"""Uses a provider once for each line of JSON on stdin, each time in a new process with the given variables."""

import asyncio
import json
import os
import sys
import traceback
from pathlib import Path

from sandyard import SandyardError
from sandyard.backends.boat.driver import BoatDriver
from sandyard.backends.cloudflare.driver import CloudflareDriver
from sandyard.backends.contract import BackendError, Installation
from sandyard.backends.e2b.bohrium import BohriumDriver
from sandyard.backends.e2b.driver import E2bDriver
from sandyard.backends.sylphx.driver import SylphxDriver
from sandyard.model.request import SandboxRequest
from sandyard.server.control.catalog.chunk_store import S3ChunkStore
from sandyard.server.control.settings import StoreLocation

DRIVERS = {"boat": BoatDriver, "bohrium": BohriumDriver, "cloudflare": CloudflareDriver, "e2b": E2bDriver}
DRIVERS["sylphx"] = SylphxDriver


async def problem(kind, url, create, options):
    if kind == "s3":
        try:
            (store := S3ChunkStore(StoreLocation(store="s3://datasets", endpoint=url), "chunks")).put("a", b"data")
            assert store.get("a") == b"data"
        except SandyardError as error:
            return error.message
        return None
    options |= {"url": url, "api_key_env": "HOSTED_TEST_KEY"} | ({"sandbox_url": url} if kind == "e2b" else {})
    driver = DRIVERS[kind](Installation("mark", Path.cwd(), Path.cwd()), DRIVERS[kind].Options(**options))
    name, request = f"sbx-{os.getpid()}", SandboxRequest(network="open")
    if found := (await driver.capabilities()).problem:
        try:
            await driver.create(name, request, None)
        except BackendError as error:
            assert error.effect == "none", "a create that never left may be made elsewhere"
        return found.detail
    if create:
        await driver.connect(name, await driver.create(name, request, None))
        assert await driver.delete(name)
    await driver.close()
    return None


for line in sys.stdin:
    if child := os.fork():
        os.waitpid(child, 0)
        continue
    os.environ.update((asked := json.loads(line)).pop("env"))
    try:
        said = asyncio.run(problem(**asked))
    except Exception:
        said = traceback.format_exc()
    print(json.dumps(said), flush=True)
    os._exit(0)
