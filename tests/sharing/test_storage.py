"""Each tenant's room for images, snapshots, datasets and volumes; and its share of a backend."""

import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard import Client, ErrorCode, SandyardError
from sandyard.model.units import MIB
from sandyard.server.control.admission import quota
from sandyard.testing.target import eventually
from support.folders import folder
from support.harness import refusal
from support.images import image_failure, layer
from support.releases import RELEASES, restored


@pytest.fixture
def tenant(own):
    with ExitStack() as clients:

        def make(name):
            client = clients.enter_context(Client(home=own.home, tenant=name))
            clients.callback(client.delete_all, everything=True)
            return client

        yield make


def line_of(client, name="storage"):
    return next(line for line in client.quota().items if line.name == name)


def mebibytes(client):
    return {kind: round(size / MIB) for kind, size in line_of(client).parts.items() if size > MIB // 2}


def add_image(client, name):
    """It takes 2 MiB, with its unpacked layer."""
    return client.images.import_(io.BytesIO(layer("f", MIB)), name)


def cache_a_step(client, path):
    """Leaves 2 MiB that can be dropped. Returns a function that says whether they are still there."""
    context = folder(path, {"Dockerfile": "FROM scratch\nCOPY f /f\n"})
    (context / "f").write_bytes(os.urandom(MIB))

    def build():
        client.images.build(context, "step:1", on_log=(log := []).append)
        client.images.import_(io.BytesIO(layer("small")), "step:1")
        return "cached" in "".join(log)

    build()
    return build


def test_one_tenants_imports_neither_evict_anothers_images_nor_block_its_snapshots(own, tenant, scratch):
    own.configure('[images]\nmax_size = "7M"')
    hog, other = tenant("hog"), tenant("other")
    is_cached = cache_a_step(other, scratch / "context")
    for number in range(3):
        add_image(hog, f"fill:{number}")
    error = image_failure(add_image, hog, "fill:3")
    assert is_cached()
    with other.create() as box:
        box.exec("head -c 1M /dev/urandom > f", check=True)
        box.snapshot("kept")
    assert (error.details["rule"], "`sandyard image delete fill:" in error.message) == ("images.max_size", True)
    assert (mebibytes(hog), mebibytes(other)) == ({"images": 6}, {"snapshots": 2, "cache": 2})
    assert line_of(hog, "image_store").limit == 7 * MIB


def test_with_no_config_a_tenant_gets_a_part_of_the_disk_and_the_owner_all(own, tenant):
    assert line_of(own.client).limit is None
    assert line_of(tenant("acme")).limit == pytest.approx(shutil.disk_usage(own.home).free / 4, rel=0.2)


@given(st.integers(100 * MIB, 1 << 44), st.lists(st.integers(0, 5), max_size=30))
def test_tenants_that_take_all_that_they_may_never_fill_the_disk(disk, turns):
    used = [0] * 6
    for turn in turns:
        used[turn] = max(used[turn], quota.default_storage(disk - sum(used), used[turn], sum(used)))
        assert (sum(used) < disk, used[turn] <= disk // 4) == (True, True)
    assert quota.default_storage(disk - disk // 4, 0, disk // 4) == quota.default_storage(disk, 0, 0)


def test_all_four_kinds_count_and_a_refusal_says_how_to_free_room(own, tenant, scratch):
    own.configure('[tenants.acme]\nmax_storage = "10M"')
    acme, data = tenant("acme"), folder(scratch / "data", {"small": "x"})
    (data / "f").write_bytes(os.urandom(MIB))
    add_image(acme, "app:1")
    acme.datasets.create("sales", data)
    acme.volumes.create("scratch")
    box = acme.create(volumes="scratch:/v")
    box.exec("head -c 1M /dev/urandom > f", check=True)
    box.snapshot("kept")
    deep = "for i in {1..300}; do mkdir -m 700 d; cd d; done"
    box.exec(f"cd /v; truncate -s 1G sparse; {deep}; head -c 6M /dev/zero > f; ln f g", check=True)
    parts = mebibytes(acme)
    assert (parts.pop("volumes") in (6, 7), parts) == (True, {"images": 2, "snapshots": 2, "datasets": 2})
    assert "storage: images 2 MiB, snapshots 2 MiB" in own.cli("quota", "--tenant", "acme").stdout

    for call in (
        lambda: add_image(acme, "app:2"),
        box.snapshot,
        box.fork,
        lambda: acme.images.commit(box.id, "app:3"),
        lambda: acme.images.build(folder(scratch / "context", {"Dockerfile": "FROM app:1\nCOPY . /\n"}), "app:4"),
        lambda: acme.datasets.create("more", data),
        lambda: acme.volumes.create("more"),
        lambda: acme.create(volumes="scratch:/v"),
        lambda: acme.create(datasets="sales:/d:write"),
    ):
        error = refusal(call)
        assert (error.code, error.details["rule"]) == (ErrorCode.QUOTA_EXCEEDED, "tenants.acme.max_storage"), error
        assert "`sandyard volume delete scratch`" in error.message
    assert len([*own.home.glob("datasets/*")]) == 1
    acme.create(volumes="scratch:/v:read", datasets="sales:/d:read").delete()
    add_image(tenant("other"), "app:1")

    box.exec("rm -r /v/d", check=True)
    add_image(acme, "app:2")


def test_a_dataset_counts_as_what_it_takes_and_work_that_does_not_fit_is_kept(own, tenant, scratch):
    own.configure('[tenants.acme]\nmax_storage = "9M"')
    acme, data = tenant("acme"), folder(scratch / "data", {"small": "x"})
    (data / "f").write_bytes(os.urandom(2 * MIB))
    for _ in range(3):
        acme.datasets.create("sales", data)
    acme.datasets.delete("sales", version=1)
    assert mebibytes(acme) == {"datasets": 4}  # the chunks once, and the current version's copy

    for version in (2, 3):
        acme.create(datasets=f"sales:/d:read:{version}").delete()
    box = acme.create(datasets="sales:/d:write")
    box.exec("head -c 3M /dev/urandom > /d/new", check=True)
    with pytest.raises(SandyardError, match="quota of storage"):
        box.delete(commit=True)
    own.configure('[tenants.acme]\nmax_storage = "20M"')
    acme.quota()
    assert box.delete(commit=True).mounts[0].produced_version == 4

    (data / "f").write_bytes(bytes(19 * MIB))  # one chunk, but a whole copy
    assert refusal(acme.datasets.create, "zeros", data).subtype == "storage"


def test_a_tenants_cache_gives_way_to_its_data(own, tenant, scratch):
    own.configure('[tenants.acme]\nmax_storage = "3M"')
    acme, data = tenant("acme"), folder(scratch / "data", {"small": "x"})
    cache_a_step(acme, scratch / "context")
    (data / "f").write_bytes(os.urandom(MIB))
    acme.datasets.create("sales", data)
    assert mebibytes(acme) == {"datasets": 2}


def test_imports_at_once_never_exceed_the_limit(own, tenant):
    own.configure('[tenants.acme]\nmax_storage = "7M"')
    acme = tenant("acme")

    def attempt(number):
        try:
            add_image(acme, f"app:{number}")
        except SandyardError as error:
            return error.code
        return None

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(attempt, range(8))) <= {None, ErrorCode.QUOTA_EXCEEDED}
    assert len(acme.images.list()) <= 3
    for number in range(8, 11):
        attempt(number)
    assert len(acme.images.list()) == 3


def test_uploads_under_way_count_together(own, tenant):
    own.configure('[tenants.acme]\nmax_storage = "3M"')
    acme, uploads = tenant("acme"), []
    with ExitStack() as readers, ThreadPoolExecutor(3) as threads, ExitStack() as writers:
        for reading, writing in (os.pipe() for _ in range(3)):
            source = readers.enter_context(open(reading, "rb", buffering=0))
            uploads.append(threads.submit(acme.images.import_, source, "a:1"))
            writers.enter_context(open(writing, "wb", buffering=0)).write(bytes(2 * MIB))
        eventually(lambda: sum(path.stat().st_size for path in own.home.glob("images/incoming/*")) > 5.9 * MIB)
        assert "under way" in image_failure(add_image, acme, "b:1").message
    assert all(upload.exception() for upload in uploads)
    add_image(acme, "b:1")


@pytest.mark.engines
def test_an_engines_volumes_are_measured(own, tenant, docker):
    own.configure(f'{docker.table()}[tenants.acme]\nmax_storage = "2M"')
    (acme := tenant("acme")).volumes.create("scratch")
    with acme.create(volumes="scratch:/v") as box:
        box.exec("head -c 3145728 /dev/zero > /v/f", check=True)
    assert (refusal(acme.create, volumes="scratch:/v").subtype, mebibytes(acme)) == ("storage", {"volumes": 3})
    acme.volumes.delete("scratch")
    assert mebibytes(acme) == {}


def test_one_tenant_takes_neither_all_of_a_backend_nor_the_head_of_its_queue(own, tenant):
    own.fleet(own.faulty("small", max_sandboxes=3))
    hog, other, late = tenant("hog"), tenant("other"), tenant("late")
    held = [hog.create() for _ in range(2)]
    assert "for other tenants" in refusal(hog.create).message
    waiting = [hog.create(queue_timeout=60, wait=False) for _ in range(3)]
    other.create()
    last = late.create(queue_timeout=60, wait=False)
    held[0].delete()
    assert last.wait_ready().usable
    assert {box.info().state for box in waiting} == {"requested"}
    held[1].delete()
    assert waiting[0].wait_ready().usable


def test_a_stated_quota_of_sandboxes_lets_a_tenant_have_a_whole_backend(own, tenant):
    own.fleet(own.faulty("small", max_sandboxes=2), more="[tenants.acme]\nmax_sandboxes = 2")
    acme = tenant("acme")
    assert [acme.create().latest.backend for _ in range(2)] == ["small", "small"]


def test_the_datasets_and_volumes_of_the_first_release_are_measured(scratch):
    with restored(RELEASES[0], scratch) as old:
        eventually(lambda: line_of(old.client).parts["datasets"] > 4096)
        old.client.volumes.create("probe")
        if len({path.parent for path in old.home.glob("local/folders/*/vol_*/")}) > 1:
            pytest.skip("its volume was made with another kind of user IDs than this host gives")
        assert line_of(old.client).parts["volumes"] > 0
