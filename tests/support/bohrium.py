"""A stand-in for Bohrium in front of our own E2B API, written from its client `lbg`.

Its images are snapshots at our server, and its network storage is two volumes there. Its sizes are only figures, since
real ones would not fit a test machine: it states the CPUs and memory, and answers `df` itself.
"""

import itertools
import json
import re
import struct
import threading
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from sandyard import Client
from sandyard.backends.contract import Installation
from sandyard.backends.e2b.bohrium import BohriumDriver
from sandyard.model.units import GIB
from support.e2b import REST, WORK, Front, Relaying, without_newer_fields

COMMIT, BUILD = r"^POST \S*/image/commit ", r"^POST \S*/image/build "
NEW_TEMPLATE, REMOVE_TEMPLATE = r"^POST \S*/sandbox_sets/template ", r"^DELETE \S*/templates/"
RESIZE, INSPECT = r"^PATCH \S*/storage ", r"^GET \S*/storage "
USUAL_IMAGE = "registry.invalid/dptech/usual:1.0"
GPU_SKU = "c16_m64_1 * NVIDIA 4090"
_PUBLIC = {
    "sdbxagent": "c1_m2_cpu",
    "scicomp-4090": GPU_SKU,
    "dynamic-image-replace": "c1_m2_cpu",
    "d-image-replace-c2-m4": "c2_m4_cpu",
    "d-image-replace-c4-m8": "c4_m8_cpu",
}
_MORE_MEMORY = 1152  # MiB, which each sandbox reports beyond its SKU's
_DF = "LC_ALL=C df -Pk /"


@dataclass
class StoredTemplate:
    """It is preparing for as many reads as `delay` says, and then in its `state`."""

    image: str = USUAL_IMAGE
    sku_name: str = "c1_m2_cpu"
    state: str = "READY"
    delay: int = 0
    extra: int = 0
    project_id: int | None = None
    public: bool = False


@dataclass
class Box:
    """After a resize, each read of its storage takes it one step on: the disk grows, and then `df` shows that."""

    template: str
    sku_name: str
    requested: int
    total: int
    used: int = GIB
    pod: str = "pod-1"
    target: int | None = None
    actual: int | None = None
    steps: list = field(default_factory=list)


class Refusal(Exception):
    """Its arguments are the HTTP status, the message, and the code in the body if that is another."""


class Bohrium(Front):
    """`charge` is what the next sandbox's row will say of its cost. `foreign` counts against the quota too."""

    def __init__(self, port):
        super().__init__(port, _Bohrium)
        self.history, self.boxes, self.jobs, self.images = {}, {}, {}, {USUAL_IMAGE: "base"}
        self.numbers, self.mounting = itertools.count(1), threading.Lock()
        self.templates = {name: StoredTemplate(sku_name=sku, public=True) for name, sku in _PUBLIC.items()}
        for name in self.templates:
            if "image-replace" in name:
                self.templates[name].image = "registry.invalid/dptech/placeholder:1"
        self._reset()

    def _reset(self):
        self.limit, self.foreign, self.charge, self.hidden = 50, 0, {}, False
        self.max_templates, self.max_extra = 10, 50
        self.mounts_fail, self.disks_stall, self.jobs_stall = False, False, False
        self.commit_error, self.new_template_state = None, "READY"

    @contextmanager
    def afresh(self):
        self._reset()
        with super().afresh():
            yield self

    @property
    def private(self):
        return {name: each for name, each in self.templates.items() if not each.public}


@asynccontextmanager
async def driving(front, folder, **options):
    """A driver with no server around it."""
    stated = BohriumDriver.Options(url=front.url, api_key_env="HOSTED_TEST_KEY", **options)
    driver = BohriumDriver(Installation(folder.name, folder, folder), stated)
    try:
        yield driver
    finally:
        await driver.close()


class _Bohrium(Relaying):
    def account(self):
        return Client(f"http://127.0.0.1:{self.server.port}", self.headers["X-API-KEY"])

    def stream(self, body, *, spoiled):
        if _DF.encode() in body and (box := self.server.boxes.get(self.headers["E2b-Sandbox-Id"])):
            line = f"overlay {box.total >> 10} {box.used >> 10} {box.total - box.used >> 10} 1% /"
            asked = body[5:].replace(_DF.encode(), f"echo Filesystem; echo '{line}'".encode())
            body = struct.pack(">BI", 0, len(asked)) + asked
        return super().stream(body, spoiled=spoiled)

    def send(self, status, body, headers=()):
        if self.path.endswith("/build_log") and body.startswith(b'"'):
            body, headers = json.loads(body).encode(), {"Content-Type": "text/plain"}
        super().send(status, body, headers)

    def provide(self, body):
        url = urlsplit(self.path)
        if "/v2/sandboxes" in url.path:
            return 404, {"code": 404, "message": "no such route"}, {}
        if re.match(f"{WORK}/(?!sandboxes$|image)", url.path):
            status, said, _ = self.fetch(self.command, self.path.removeprefix(WORK), body)
            return status, self.sized(without_newer_fields(said)), {}
        status, listed, _ = self.fetch("GET", "/v2/sandboxes?limit=1000")
        if status != 200:
            return 200, {"code": status, "message": "invalid access key"}, {}
        self.live = {each["sandboxID"]: 2 if each["state"] == "running" else 7 for each in listed}
        self.query, self.asked = dict(parse_qsl(url.query)), json.loads(body or "null")
        try:
            if (self.command, url.path) == ("POST", f"{WORK}/sandboxes"):
                return self.create()
            for pattern, serve in _ROUTES.items():
                if found := re.fullmatch(pattern, f"{self.command} {url.path}"):
                    data = serve(self, *map(unquote, found.groups()))
                    return 200, data if isinstance(data, str) else {"code": 0, "data": data}, {}
            raise Refusal(404, "no such route")
        except Refusal as refusal:
            status, message, *code = refusal.args
            return status, {"code": code[0] if code else status, "message": message}, {}

    def sized(self, said):
        if not (isinstance(said, dict) and (box := self.server.boxes.get(said.get("sandboxID")))):
            return said
        cpus, memory = map(int, re.findall(r"\d+", box.sku_name)[:2])
        return said | {"templateID": box.template, "cpuCount": cpus, "memoryMB": memory * 1024 + _MORE_MEMORY}

    def mounts(self, metadata, template):
        asked = metadata.get("bohr.launching.io/mount-user-storage") == "true" and not self.server.mounts_fail
        names = ["personal"] * asked + ["share"] * bool(template.project_id or (asked and self.headers["X-PROJECT-ID"]))
        if names:
            with self.server.mounting, self.account() as account:
                for name in set(names) - {each.name for each in account.volumes.list()}:
                    account.volumes.create(name)
        return [{"name": name, "path": f"/{name}"} for name in names]

    def create(self):
        server, name, metadata = self.server, self.asked["templateID"], self.asked.get("metadata", {})
        if (used := len(self.live) + server.foreign) >= server.limit:
            raise Refusal(400, f"running sandbox limit reached ({used}/{server.limit})")
        if (template := self.template(name)).delay or template.state != "READY":
            raise Refusal(400, "the image cache is not ready")
        if not (source := server.images.get(metadata.get("e2b.agents.kruise.io/image", template.image))):
            raise Refusal(500, "the image cannot be pulled")
        del self.headers["Idempotency-Key"]
        asked = self.asked | {"templateID": source, "volumeMounts": self.mounts(metadata, template)}
        status, said, _ = self.fetch("POST", "/sandboxes", json.dumps(asked))
        if status == 201:
            size = (30 + template.extra) * GIB
            server.boxes[said["sandboxID"]] = Box(name, template.sku_name, size, size * 98 // 100)
            server.history[said["sandboxID"]] = server.charge
        return status, self.sized(said), {}

    def quota(self):
        def slots(limit, used):
            return {"limit": limit, "used": used, "remaining": limit - used, "source": "default"}

        return {
            "running_sandboxes": slots(self.server.limit, len(self.live) + self.server.foreign),
            "templates": slots(self.server.max_templates, len(self.server.private)),
            "max_extra_ephemeral_storage_gb": {"limit": self.server.max_extra, "source": "default"},
        }

    def row(self, name):
        box = self.server.boxes.get(name)
        about = {"template": box.template, "sku_name": box.sku_name} if box else {}
        return {"sandbox_id": name, "status": self.live.get(name, 5), **about}

    def sandboxes(self):
        return [] if self.server.hidden else [*map(self.row, self.live)]

    def page(self):
        rows, page = [self.row(name) | more for name, more in [*self.server.history.items()]], int(self.query["page"])
        return {"list": rows[::-1][(page - 1) * 2 : page * 2]}

    def template(self, name):
        if name not in self.server.templates:
            raise Refusal(404, "template not found or already deleted")
        return self.server.templates[name]

    def list_templates(self):
        everything = enumerate([*self.server.templates.items()])
        return [
            {"id": n, "name": name, "image": each.image, "sku_name": each.sku_name} for n, (name, each) in everything
        ]

    def new_template(self):
        server, asked = self.server, self.asked
        name, extra = asked.get("name"), asked.get("extra_ephemeral_storage_gb", 0)
        if not (name and asked.get("image") and asked.get("sku_name")) or len(name) > 31 or name in server.templates:
            raise Refusal(400, "a template needs a new name, an image and a sku_name")
        if asked["image"].endswith("latest") or extra > server.max_extra or (extra and asked.get("visibility") == 1):
            raise Refusal(400, "that image or that storage is not allowed")
        if len(server.private) >= server.max_templates:
            raise Refusal(400, "template limit reached")
        state = server.new_template_state if asked["image"] in server.images else "FAILED"
        public, project = asked.get("visibility") == 1, asked.get("project_id")
        server.templates[name] = StoredTemplate(asked["image"], asked["sku_name"], state, 2, extra, project, public)
        return {"name": name}

    def preparation(self, name):
        template = self.template(name)
        state = "PREPARING" if template.delay else template.state
        template.delay = max(template.delay - 1, 0)
        publication = {"state": state, "revision_id": 1, "message": "no cache" if state == "FAILED" else ""}
        return {"preparation_status": "READY", "desired_revision_id": 1, "publication": publication}

    def remove_template(self, name):
        if self.template(name).public:
            raise Refusal(403, "that template is not yours")
        del self.server.templates[name]

    def box(self, name):
        if name not in self.live or name not in self.server.boxes:
            raise Refusal(404, "sandbox not found")
        return self.server.boxes[name]

    def storage(self, name):
        if (box := self.box(name)).steps and not self.server.disks_stall:
            vars(box).update(box.steps.pop(0))
        sizes = {"requested_bytes": box.requested, "runtime_target_bytes": box.target}
        return {
            "status": "complete",
            "warnings": [],
            "sandbox": {"pod_uid": box.pod, "pod_ready": True},
            "rootfs": sizes | {"runtime_actual_bytes": box.actual},
        }

    def resize(self, name):
        box, target = self.box(name), re.fullmatch(r"([1-9][0-9]*)Gi", self.asked["target"])
        if not target or type(self.asked["timeout_seconds"]) is not int or int(target[1]) > 30 + self.server.max_extra:
            raise Refusal(400, "that target is not allowed")
        if (size := int(target[1]) * GIB) < (box.target or box.requested):
            raise Refusal(400, "a disk can only grow")
        if size != box.target:
            box.target, box.steps = size, [{}, {"actual": size}, {"total": size * 98 // 100}]
        return {"status": "pending", "pod_uid_unchanged": True, "sandbox": {"pod_uid": box.pod}}

    def new_job(self, work):
        """`work` returns a snapshot's ID, or None and a reason. The job says so at its third read."""
        name, project = self.asked.get("imageName"), self.asked.get("projectId")
        if not name or type(project) is not int:
            raise Refusal(400, "imageName and projectId are required")
        url = f"registry.invalid/prod-{project}/{name if ':' in name else f'{name}:latest'}"
        number = next(self.server.numbers)
        job = self.server.jobs[number] = {"id": number, "imageName": name, "imageUrl": url, "status": 0}
        job["log"], job["reads"] = [], 0
        with self.account() as account:
            job["outcome"] = work(account, job["log"])
        return {"id": number, "imageUrl": url}

    def commit(self):
        self.box(name := self.asked.get("sandboxId"))
        error = self.server.commit_error
        return self.new_job(lambda account, _: (None, error) if error else (account.connect(name).snapshot().id, None))

    def build(self):
        """Whatever its FROM says, it starts from our `base` with no network, and runs only the RUN lines."""

        def work(account, log):
            with account.create(network="none") as box:
                for command in re.findall(r"^RUN (.*)", self.asked["dockerfile"], re.MULTILINE):
                    log += [f"RUN {command}\n", (result := box.exec(command, user="root")).stdout]
                    if result.exit_code:
                        return None, f"exit status {result.exit_code}"
                return box.snapshot().id, None

        if len(self.asked["dockerfile"].encode()) > 64 << 10:
            raise Refusal(400, "the dockerfile is too large")
        return self.new_job(work)

    def job(self, number):
        if int(number) not in self.server.jobs:
            raise Refusal(200, "image build record not found", 1003)
        return self.server.jobs[int(number)]

    def read_job(self, number):
        job = self.job(number)
        job["reads"] += "outcome" in job and not self.server.jobs_stall
        snapshot, error = job["outcome"] if job["reads"] > 2 else (None, None)
        job |= {"status": 2 if snapshot else 3 if error else 1, "errorMsg": error and "failed", "errorDetail": error}
        if snapshot:
            self.server.images[job["imageUrl"]] = snapshot
        return _shown(job)

    def build_log(self, number):
        text = "".join((job := self.job(number))["log"])
        return text[: len(text) * job["reads"] // 3]

    def images(self):
        found = [_shown(job) for job in [*self.server.jobs.values()] if self.query["imageName"] == job["imageName"]]
        return {"items": found, "total": len(found)}


def _shown(job):
    return {name: value for name, value in job.items() if name not in ("log", "reads", "outcome")}


_ROUTES = {
    f"GET {REST}/quota/me": _Bohrium.quota,
    f"GET {REST}/sandboxes": _Bohrium.sandboxes,
    f"GET {REST}/sandboxes/page": _Bohrium.page,
    f"GET {REST}/sandboxes/([^/]+)/storage": _Bohrium.storage,
    f"PATCH {REST}/sandboxes/([^/]+)/storage": _Bohrium.resize,
    f"GET {REST}/templates": _Bohrium.list_templates,
    f"POST {REST}/sandbox_sets/template": _Bohrium.new_template,
    f"GET {REST}/templates/([^/]+)/preparation": _Bohrium.preparation,
    f"DELETE {REST}/templates/([^/]+)": _Bohrium.remove_template,
    f"POST {WORK}/image/commit": _Bohrium.commit,
    f"POST {WORK}/image/build": _Bohrium.build,
    f"GET {WORK}/image/commit/([0-9]+)": _Bohrium.read_job,
    f"GET {WORK}/image/([0-9]+)/build_log": _Bohrium.build_log,
    f"GET {WORK}/images": _Bohrium.images,
}
