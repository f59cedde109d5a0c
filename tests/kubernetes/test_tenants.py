"""What a cluster's nodes hold, or pull with its secrets, is its owner's."""

import pytest

from sandyard import Client
from sandyard.testing.images import Layout
from support import registry as registries
from support.engines import busybox_root
from support.images import ARCH, image_failure

pytestmark = pytest.mark.engines


def test_another_tenant_gets_a_nodes_image_only_if_it_could_pull_it(site, cluster, scratch, monkeypatch):
    monkeypatch.setenv("PASSWORD", registries.PASSWORD)
    with (
        registries.registry(scratch / "storage") as open_to_all,
        registries.guarded(open_to_all.storage, "basic", scratch) as guarded,
        Client(home=site.home, tenant="other") as other,
    ):
        layout = Layout()
        open_to_all.push("private:1", layout, layout.image([busybox_root()], ARCH))
        name = cluster.load(f"{guarded.address}/private:1", busybox_root())
        assert "private_registries" in image_failure(other.create, image=name).message
        site.configure(f'{cluster.table()}[images]\nprivate_registries = ["{guarded.address}"]')
        assert "no login is stored" in image_failure(other.create, image=name).message
        other.images.login(guarded.address, registries.USER, from_env="PASSWORD")
        try:
            boxes = [other.create(wait=False, **request) for request in ({}, {"image": name})]
            assert all(box.wait_ready().usable for box in boxes)
            other.images.logout(guarded.address)
            assert "no login is stored" in image_failure(other.create, image=name).message
        finally:
            other.delete_all(everything=True)
