"""The shipped bridge Worker on real workerd, set up as its own wrangler.json says."""

import json
import os
import subprocess
import sys

from support.engines import run
from support.node import node_path, packages_of

KEY = "bridge-key-" + "k" * 32
_BUNDLING = "--bundle --format=esm --conditions=workerd,worker,browser --external:cloudflare:* --external:node:*"


def _config(wrangler):
    objects = wrangler["durable_objects"]["bindings"]
    bindings = [f'(name = "{each["name"]}", durableObjectNamespace = "{each["class_name"]}")' for each in objects]
    bindings += [f'(name = "{each["binding"]}", workerLoader = ())' for each in wrangler["worker_loaders"]]
    classes = wrangler["migrations"][0]["new_sqlite_classes"]
    return f"""
        using Workerd = import "/workerd/workerd.capnp";
        const config :Workerd.Config = (
          services = [
            (name = "bridge", worker = (
              modules = [(name = "bridge.js", esModule = embed "bridge.js")],
              compatibilityDate = "{wrangler["compatibility_date"]}",
              compatibilityFlags = {json.dumps(wrangler["compatibility_flags"])},
              bindings = [{", ".join(bindings)}, (name = "BRIDGE_KEY", fromEnvironment = "BRIDGE_KEY")],
              durableObjectNamespaces = [
                {", ".join(f'(className = "{name}", uniqueKey = "{name}", enableSql = true)' for name in classes)}
              ],
              durableObjectStorage = (localDisk = "disk"),
            )),
            (name = "disk", disk = (path = "disk", writable = true)),
            (name = "internet", network = (allow = [])),
          ],
          sockets = [(name = "http", service = "bridge")],
        );
    """


class Workerd:
    def __init__(self, folder):
        self.folder, self.port = folder, 0
        run(sys.executable, "-m", "sandyard.backends.cloudflare", folder)
        self._modules = packages_of(folder / "package.json") / "node_modules"
        (folder / "node_modules").symlink_to(self._modules)
        (folder / "disk").mkdir()
        wrangler = json.loads((folder / "wrangler.json").read_text())
        (folder / "config.capnp").write_text(_config(wrangler))
        esbuild = "env", f"PATH={node_path()}", self._modules / ".bin/esbuild"
        run(*esbuild, wrangler["main"], *_BUNDLING.split(), "--outfile=bridge.js", cwd=folder)

    def start(self, key=KEY):
        [program] = self._modules.glob("@cloudflare/workerd-*/bin/workerd")
        address = f"--socket-addr=http=127.0.0.1:{self.port}"
        reading, writing = os.pipe()
        with (self.folder / "log").open("a") as log, open(reading) as events:
            self.process = subprocess.Popen(
                [program, "serve", "--experimental", "config.capnp", address, f"--control-fd={writing}"],
                cwd=self.folder,
                env={"BRIDGE_KEY": key} if key else {},
                stderr=log,
                pass_fds=[writing],
            )
            os.close(writing)
            event = events.readline()
        assert event, (self.folder / "log").read_text()
        self.port = json.loads(event)["port"]
        self.url = f"http://127.0.0.1:{self.port}"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
