"""What `bohrium` keeps: images and their templates, disks, and the account's network storage."""

import secrets
import shutil

import pytest
from pydantic import ValidationError

from sandyard.backends.contract import BackendError
from sandyard.backends.e2b.bohrium.options import BohriumOptions
from sandyard.model.request import SandboxRequest
from sandyard.model.units import GIB, MIB
from sandyard.testing.target import eventually
from support.bohrium import (
    BUILD,
    COMMIT,
    INSPECT,
    NEW_TEMPLATE,
    REMOVE_TEMPLATE,
    RESIZE,
    Bohrium,
    StoredTemplate,
    driving,
)
from support.e2b import customer
from support.harness import refusal
from support.hosted import FAULTS, table

pytestmark = [pytest.mark.matrix, pytest.mark.long]

KEY = f"sandyard-{'a' * 20}"
GUESTS_KEY = "/var/lib/sandyard-guest/key"
OPEN = SandboxRequest(network="open")
OPTIONS = "list_delay = 0.2\nproject_id = 7\n"


@pytest.fixture(scope="module")
def own(served, new_home, module_scratch):
    front = Bohrium(served.port)
    mounting = table("bohrium", front.url, f"{OPTIONS}mount_user_storage = true\npriority = -1")
    config = table("bohrium", front.url, OPTIONS) + mounting.replace("backends.bohrium", "backends.mounting")
    with customer(new_home, module_scratch / "bohrium-state-customer", served, front, config) as made:
        made.front = front
        yield made


@pytest.fixture
def front(own, served):
    with own.front.afresh() as made:
        yield made
    eventually(lambda: (served.account.list(), made.private) == ([], {}))


@pytest.fixture
async def driver(front, scratch):
    async with driving(front, scratch, project_id=7, list_delay=0.2, image_timeout=2, resize_timeout=1.5) as made:
        yield made
        await made.delete("sbx_a")
        await made.provider_images.remove(KEY, None)


def create(own, **request):
    return own.client.create(network="open", confirm=True, **request)


def there(front, box):
    return front.boxes[box.report(canaries=False).handle["sandbox"]]


def build(own, folder, dockerfile, **options):
    (folder / "Dockerfile").write_text(dockerfile)
    return own.client.images.build(folder, "built:1", backend="bohrium", network="open", confirm=True, **options)


def test_a_snapshot_outlives_its_sandbox_and_its_template_goes_with_it(own, front):
    with create(own, cpus=2, disk="40G") as box:
        box.files.write("notes", "saved")
        key = box.files.read(GUESTS_KEY)
        assert refusal(box.snapshot).subtype == "billing_resource"
        snapshot = box.snapshot(confirm=True)
    [template] = front.private.values()
    assert (template.sku_name, template.extra, template.project_id) == ("c2_m4_cpu", 10, None)
    for stated, cpus, disk in [({}, 2, 40), ({"cpus": 4}, 4, 30)]:
        with create(own, snapshot=snapshot.id, **stated) as copy:
            limits, storage = copy.latest.limits, copy.storage.inspect()
            assert (copy.files.read("notes"), limits.cpus, limits.disk) == (b"saved", cpus, disk * GIB)
            assert (storage.status, copy.files.read(GUESTS_KEY) == key) == ("ready", False)
    assert "cannot shrink" in refusal(create, own, snapshot=snapshot.id, disk="35G").message
    assert own.client.backends(refresh=True)[0].capabilities.templates == ["base", "sdbxagent"]
    own.client.snapshots.delete(snapshot.id)


@pytest.mark.parametrize("fault", ["dropped", "429"])
def test_a_commit_whose_answers_are_spoiled_makes_one_image_and_one_template(own, front, fault):
    jobs = len(front.jobs)
    for call in (COMMIT, NEW_TEMPLATE, r"^GET \S*/image/commit/", r"/preparation ", REMOVE_TEMPLATE):
        front.spoil(call, **FAULTS[fault])
    with create(own) as box:
        box.files.write("notes", "saved")
        own.client.images.commit(box.id, "committed:latest", confirm=True)
    assert (len(front.jobs), len(front.private)) == (jobs + 1, 1)
    with create(own, image="committed") as copy:
        assert copy.files.read("notes") == b"saved"
    own.client.images.delete("committed")


def test_a_crash_while_the_template_is_made_leaves_none(own, front):
    with create(own) as box:
        front.spoil(NEW_TEMPLATE, delivered=True, then=own.server().kill)
        snapshot = box.snapshot(confirm=True)  # the client sends it again, to a new server
    eventually(lambda: (front.count(NEW_TEMPLATE), len(front.private)) == (2, 1))
    own.client.snapshots.delete(snapshot.id)


def test_a_build_has_its_log_and_a_failed_one_its_reason(own, served, front, scratch):
    log = []
    build(own, scratch, f"FROM python:3.12\nRUN echo built > /mark; echo {served.secret} and more", on_log=log.append)
    assert ("".join(log).count("\n[the key] and more\n"), served.secret in "".join(log)) == (1, False)
    with create(own, image="built:1") as box:
        assert box.files.read("/mark") == b"built\n"
    own.client.images.delete("built:1")
    error = refusal(build, own, scratch, "FROM python:3.12\nRUN echo why; exit 3", on_log=log.append)
    assert (error.subtype, "exit status 3" in error.message, "".join(log)[-5:]) == ("step_failed", True, "\nwhy\n")
    error = refusal(build, own, scratch, f"FROM python:3.12\nRUN echo {'é' * 33_000}")
    assert ("at most 64 KiB" in error.message, front.count(BUILD)) == (True, 2)


def test_a_template_that_cannot_be_prepared_is_removed(own, front):
    front.new_template_state = "FAILED"
    with create(own) as box:
        assert "no cache" in refusal(box.snapshot, confirm=True).message
        assert (box.exec("echo ok").stdout, own.client.snapshots.list()) == ("ok\n", [])
    assert front.count(NEW_TEMPLATE) == 1


async def test_no_image_is_made_that_could_not_be_used_since_none_can_be_deleted(driver, front):
    instance = await driver.create("sbx_a", OPEN, None)
    front.max_templates, front.templates["other"] = 1, StoredTemplate()
    with pytest.raises(BackendError, match="has 1 of its 1"):
        await driver.provider_images.save(KEY, "sbx_a", instance)
    with pytest.raises(BackendError, match="has 1 of its 1"):
        await driver.provider_images.build(KEY, "FROM python:3.12", print)
    del front.templates["other"]
    front.rewrite = lambda line, body: {"code": 0, "data": {"status": "partial"}} if "/storage" in line else body
    with pytest.raises(BackendError, match="cannot say now how much room") as raised:
        await driver.provider_images.save(KEY, "sbx_a", instance)
    assert (raised.value.effect, front.count(COMMIT), front.count(BUILD)) == ("none", 0, 0)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda front: setattr(front, "commit_error", "no space left"), "failed at Bohrium: no space left"),
        (lambda front: setattr(front, "jobs_stall", True), "did not end within"),
        (lambda front: front.spoil(COMMIT, **FAULTS["502-before"]), "answered 502"),
        (lambda front: setattr(front, "rewrite", with_latest_tag), "ends in latest"),
    ],
)
async def test_a_commit_that_gives_no_usable_image_gets_no_template(driver, front, spoil, words):
    instance, key = await driver.create("sbx_a", OPEN, None), f"sandyard-{secrets.token_hex(10)}"
    spoil(front)
    with pytest.raises(BackendError, match=words):
        await driver.provider_images.save(key, "sbx_a", instance)
    assert (front.count(COMMIT), front.count(NEW_TEMPLATE)) == (1, 0)


def with_latest_tag(line, body):
    if "/image/commit/" in line:
        body["data"]["imageUrl"] = "registry.invalid:5000/image:dev-LATEST"
    return body


async def test_a_gateways_404_is_not_taken_for_a_removed_template(driver, front):
    front.templates[KEY] = StoredTemplate()
    front.spoil(REMOVE_TEMPLATE, 404, delivered=False)
    with pytest.raises(BackendError, match="answered 404"):
        await driver.provider_images.remove(KEY, None)


def test_a_commit_is_refused_until_the_disk_has_room_for_what_has_changed(own, front):
    with create(own) as box:
        disk = there(front, box)
        disk.used = 20 * GIB
        assert f"sandyard storage resize {box.id} 47G" in refusal(box.snapshot, confirm=True).message
        disk.used, disk.total = 100 * MIB, 230 * MIB
        box.exec("head -c 50M /dev/urandom > large; touch -d 2001-01-01 large", check=True)
        assert ("a commit needs" in refusal(box.snapshot, confirm=True).message, front.count(COMMIT)) == (True, 0)
        box.files.remove("large")
        own.client.snapshots.delete(box.snapshot(confirm=True).id)
    assert front.count(RESIZE) == 0


def test_a_disk_is_shown_and_grows_once_all_the_evidence_agrees(own, front, scratch):
    if shutil.disk_usage(scratch).total < 60 * GIB:
        pytest.skip("the server measures this machine's disk in place of Bohrium's, and it is too small")
    with create(own) as box:
        before = box.storage.inspect()
        assert (before.limit, before.complete, before.can_grow, before.status) == (30 * GIB, True, True, "ready")
        assert (box.storage.resize("30G").status, front.count(RESIZE)) == ("ready", 0)
        assert "ask for 33G" in refusal(box.storage.resize, "32.5G").message
        assert "at most 80 GiB" in refusal(box.storage.resize, "81G").message
        front.spoil(RESIZE, 400, delivered=False)
        assert (refusal(box.storage.resize, "50G").effect, box.storage.inspect().status) == ("none", "ready")
        front.spoil(RESIZE, **FAULTS["dropped"])
        after = box.storage.resize("33G")
        assert (after.limit, after.status, there(front, box).steps) == (33 * GIB, "ready", [])


async def test_a_resize_that_stalls_can_be_sent_again_and_a_new_pod_is_named(driver, front):
    disk = front.boxes[(await driver.create("sbx_a", OPEN, None)).handle["sandbox"]]
    front.disks_stall = True
    with pytest.raises(BackendError, match="resize again") as raised:
        await driver.resizing.grow_disk("sbx_a", 40 * GIB)
    front.disks_stall = False
    assert (raised.value.effect, await driver.resizing.grow_disk("sbx_a", 40 * GIB) > 38 * GIB) == ("applied", True)
    front.spoil(RESIZE, 429, delivered=False, then=lambda: front.spoil(INSPECT, 502, delivered=False, then=replace))

    def replace():
        disk.pod = "pod-2"

    with pytest.raises(BackendError, match="replaced its pod"):
        await driver.resizing.grow_disk("sbx_a", 50 * GIB)


async def test_a_sandbox_whose_stated_disk_is_refused_is_not_left_behind(driver, front):
    front.spoil(RESIZE, 400, delivered=False)
    with pytest.raises(BackendError, match="answered 400") as raised:
        await driver.create("sbx_a", SandboxRequest(network="open", disk="40G"), None)
    assert (raised.value.effect, await driver.delete("sbx_a")) == ("applied", True)


async def test_somebody_elses_sandbox_with_no_start_time_does_not_hide_ours(driver, served, front):
    def unknown(line, body):
        return body | {"startedAt": "<unknown>"} if line.startswith("GET") and theirs.id in line else body

    with served.account.create() as theirs:
        front.rewrite = unknown
        await driver.create("sbx_a", OPEN, None)
        assert await driver.owned() == ["sbx_a"]


def test_network_storage_is_mounted_only_on_request_and_is_in_no_snapshot_or_search(own, front):
    with create(own, backend="mounting") as box:
        box.exec("mkdir -p /share/deep; touch /share/deep/needle /personal/needle /tmp/needle needle", check=True)
        report = box.report(canaries=False)
        assert any("network storage at /personal and /share" in risk for risk in report.risks)

        def search(pattern, path, **options):
            return sorted(entry.path for entry in box.files.find(pattern, path, **options))

        assert search("needle", "/") == ["/tmp/needle", "/workspace/needle"]
        assert [path.rpartition("../")[2] for path in search("needle", "..")] == ["tmp/needle", "workspace/needle"]
        assert (search("needle", "/share"), len(search("needle", "/", limit=1))) == (["/share/deep/needle"], 1)
        assert "/personal" in search("[^a]ersona\\l", "/")
        snapshot = box.snapshot(confirm=True)
        box.files.remove("/share/deep/needle")
    with create(own, snapshot=snapshot.id) as copy:
        assert copy.exec("ls -d needle /personal/needle /share/deep/needle").stdout == "/personal/needle\nneedle\n"
    own.client.snapshots.delete(snapshot.id)
    with create(own) as plain:
        assert (plain.exec("test -e /personal/needle").exit_code, plain.latest.backend) == (1, "bohrium")
        assert "none of the account's storage" in plain.report(canaries=False).boundary


def test_a_sandbox_whose_storage_is_not_as_configured_fails(own, front):
    front.mounts_fail, front.templates["bound"] = True, StoredTemplate(project_id=7)
    assert "did not mount /personal" in refusal(create, own, backend="mounting").message
    own.client.backends(refresh=True)
    assert "mounts the account's /share" in refusal(create, own, backend="bohrium", template="bound").message
    del front.templates["bound"]


@pytest.mark.parametrize("path", ["", "/", "..", "a/../..", " ..", "/team"])
def test_a_share_subpath_that_bohrium_would_take_for_another_is_refused(path):
    with pytest.raises(ValidationError, match="a folder below"):
        BohriumOptions(project_id=7, mount_user_storage=True, share_subpath=path)
    with pytest.raises(ValidationError, match="needs mount_user_storage"):
        BohriumOptions(project_id=7, share_subpath="team")
