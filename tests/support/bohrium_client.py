"""Drives the stand-in for Bohrium with its own client `lbg`, whose folder is on the path. It runs as a script.

It calls what the commands of `lbg` call, and not its `main`, which would look for a newer release.
"""

import os
import sys
from argparse import Namespace
from pathlib import Path


class Flags(Namespace):
    """A flag that is not given is None."""

    def __getattr__(self, name):
        return None


def main(url, name, dockerfile):
    from lbgcli.sdbx._template_status import watch_template
    from lbgcli.sdbx.sdbx import SdbxModule
    from lbgcore.sdbx import SdbxBackendError, SdbxOpenApiClient, resolve_sdbx_settings

    flags = Flags(api_key=os.environ["HOSTED_TEST_KEY"], project_id=7)
    settings = resolve_sdbx_settings(Namespace(resolve_base_url=lambda: url), flags)
    client, lbg = SdbxOpenApiClient(settings), SdbxModule.__new__(SdbxModule)

    assert client.get_my_quota()["max_extra_ephemeral_storage_gb"]["limit"] == 50
    [usual] = (each for each in client.list_sandbox_set_templates() if each["name"] == "sdbxagent")
    wanted = Flags(timeout=600, mount_user_storage=True, share_subpath="team", image=usual["image"])
    timeout, metadata = lbg._resolve_create_lifetime(wanted)
    box = client.create_sandbox("d-image-replace-c2-m4", timeout=timeout, metadata=metadata)["sandboxID"]
    [row] = client.list_sandboxes()
    assert row in client.list_sandboxes(query="all")

    pod = lbg._storage_pod_uid(client.resize_storage(box, target="40Gi", timeout_seconds=180))
    seen = [client.get_storage_inspection(box) for _ in range(3)]
    lbg._require_matching_storage_pod_uid(seen[-1], pod)
    assert [lbg._storage_observation_ready(each, 40 << 30) for each in seen] == [False, True, True]

    def finished(job):
        records = [client.get_image_commit(job["id"]) for _ in range(3)]
        assert [lbg._is_image_terminal(each) for each in records] == [False, False, True]
        assert lbg._image_record_exit_code(records[-1]) == 0
        return records[-1]["imageUrl"]

    def publish(image, sku, extra):
        stated = Flags(name=name, image=image, sku_name=sku, visibility=2, extra_ephemeral_storage_gb=extra)
        client.create_sandbox_set_template(lbg._build_template_payload(stated))
        watch_template(client, settings, name, interval=0.01, timeout=20)
        removals = [client.delete_sandbox_set_template(name)["status"] for _ in range(2)]
        assert removals == ["deleted", "already_deleted"]

    named = Flags(image_name=f"{name}:v1", sandbox_id=box)
    job = client.commit_image(lbg._build_image_commit_payload(named, settings))
    publish(finished(job), row["sku_name"], 10)
    named = Flags(image_name=f"{name}:v1", dockerfile_path=dockerfile)
    assert job["id"] in [each["id"] for each in client.search_images(lbg._build_image_search_params(named))["items"]]
    job = client.build_image(lbg._build_image_build_payload(named, settings))
    publish(finished(job), usual["sku_name"], None)
    assert client.get_image_build_log(job["id"]) == f"{Path(dockerfile).read_text().splitlines()[1]}\nhello\n"
    try:
        client.get_image_build_log(10**6)
    except SdbxBackendError as error:
        print(box, error)


if __name__ == "__main__":
    main(*sys.argv[1:])
