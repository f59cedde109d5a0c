"""The shipped bridge Worker on real workerd, set up as its own wrangler.json says, beside a Worker of a user's."""

import http.client
import json
import os
import subprocess
import sys
from contextlib import closing
from urllib.parse import quote

from support.engines import run
from support.node import node_path, packages_of

KEY = "bridge-key-" + "k" * 32
_BUNDLING = "--bundle --format=esm --conditions=workerd,worker,browser --external:cloudflare:* --external:node:*"

# What a user adds to wrangler.json, to attach the objects of a Worker of their own. The last leads to a bridge's class.
_ADDED = [
    {"name": "AGENTS", "class_name": "Agent", "script_name": "app"},
    {"name": "PLAIN", "class_name": "Plain", "script_name": "app"},
    {"name": "OLD", "class_name": "Agent", "script_name": "old"},
    {"name": "OTHER_BRIDGE", "class_name": "Sandbox", "script_name": "bridge"},
]
# That Worker. POST /NAME/CALL calls a method of its Agent, with the body's list as arguments.
_APP = """
import { getWorkspace, withWorkspace } from "@cloudflare/computer";
import { DurableObject } from "cloudflare:workers";

export class Plain extends DurableObject {}

export class Agent extends withWorkspace(class extends DurableObject {}, (self) => ({ storage: self.ctx.storage })) {
  async fs(call, ...given) {
    return (await getWorkspace(this)).fs[call](...given);
  }

  async remember(value) {
    this.ctx.storage.kv.put("own", value);
    await this.ctx.storage.setAlarm(4e12);
  }

  async about() {
    const { id, storage } = this.ctx;
    return { id: id.toString(), keys: Object.fromEntries(storage.kv.list()), alarm: await storage.getAlarm() };
  }

  alarm() {}

  restart() {
    this.ctx.abort();
  }
}

export default {
  async fetch(request, env) {
    const [, name, call] = new URL(request.url).pathname.split("/").map(decodeURIComponent);
    const done = env.AGENTS.getByName(name)[call](...(await request.json()));
    return Response.json((await done.catch((error) => ({ error: error.code ?? error.message }))) ?? null);
  },
};
"""


def _binding(each):
    service = f', serviceName = "{each["script_name"]}"' if "script_name" in each else ""
    return f'(name = "{each["name"]}", durableObjectNamespace = (className = "{each["class_name"]}"{service}))'


def _namespaces(classes):
    return ", ".join(f'(className = "{name}", uniqueKey = "{name}", enableSql = true)' for name in classes)


def _config(wrangler):
    bindings = [_binding(each) for each in wrangler["durable_objects"]["bindings"] + _ADDED]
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
              durableObjectNamespaces = [{_namespaces(classes)}],
              durableObjectStorage = (localDisk = "disk"),
            )),
            (name = "app", worker = (
              modules = [(name = "app.js", esModule = embed "app.js")],
              compatibilityDate = "{wrangler["compatibility_date"]}",
              compatibilityFlags = ["nodejs_compat"],
              bindings = [{_binding({"name": "AGENTS", "class_name": "Agent"})}],
              durableObjectNamespaces = [{_namespaces(["Agent", "Plain"])}],
              durableObjectStorage = (localDisk = "disk"),
            )),
            (name = "old", worker = (
              modules = [(name = "app.js", esModule = embed "app.js")],
              compatibilityDate = "2026-01-01",
              compatibilityFlags = ["nodejs_compat"],
              durableObjectNamespaces = [(className = "Agent", uniqueKey = "old", enableSql = true)],
              durableObjectStorage = (localDisk = "disk"),
            )),
            (name = "disk", disk = (path = "disk", writable = true)),
            (name = "internet", network = (allow = [])),
          ],
          sockets = [(name = "http", service = "bridge"), (name = "app", service = "app")],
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
        (folder / "users-own.js").write_text(_APP)
        run(*esbuild, f"bridge={wrangler['main']}", "app=users-own.js", *_BUNDLING.split(), "--outdir=.", cwd=folder)

    def start(self, key=KEY):
        [program] = self._modules.glob("@cloudflare/workerd-*/bin/workerd")
        addresses = f"--socket-addr=http=127.0.0.1:{self.port}", "--socket-addr=app=127.0.0.1:0"
        reading, writing = os.pipe()
        with (self.folder / "log").open("a") as log, open(reading) as events:
            self.process = subprocess.Popen(
                [program, "serve", "--experimental", "config.capnp", *addresses, f"--control-fd={writing}"],
                cwd=self.folder,
                env={"BRIDGE_KEY": key} if key else {},
                stderr=log,
                pass_fds=[writing],
            )
            os.close(writing)
            lines = [events.readline() for _ in addresses]
        assert all(lines), (self.folder / "log").read_text()
        ports = {event["socket"]: event["port"] for event in map(json.loads, lines)}
        self.port, self._app_port = ports["http"], ports["app"]
        self.url = f"http://127.0.0.1:{self.port}"

    def agent(self, name, call, *arguments):
        """Calls an object of the user's own Worker, as that Worker does."""
        with closing(http.client.HTTPConnection("127.0.0.1", self._app_port)) as connection:
            connection.request("POST", f"/{quote(name, safe='')}/{call}", json.dumps(arguments))
            return json.load(connection.getresponse())

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
