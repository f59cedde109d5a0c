"""The gateway, ports and secrets. They are tried against the API itself, so nothing is sent anywhere else."""

import os

import pytest

from sandyard import Sandbox, SandyardError
from sandyard.model.secrets import API_HOST, KEY_FILE
from sandyard.testing.target import Target


def test_only_what_is_allowed_is_relayed_and_the_workload_cannot_change_that(target: Target) -> None:
    target.need(target.can.gateway and target.can.secrets, "a gateway")
    with target.create(inherit_auth=True, confirm_inherit_auth=True) as box:
        assert "401" in box.network.probe(f"http://{API_HOST}/healthz").checks[-1].detail
        box.network.set(allow="allowed.invalid:1")
        for denied, layer in (("denied.invalid", "dns"), (f"{API_HOST}:81", "tcp")):
            found = box.network.probe(denied).checks[-1]
            assert (found.name, "was denied" in found.detail) == (layer, True)
        bounding = box.files.read_text("/proc/self/status").partition("CapBnd:")[2].split()[0]
        assert not int(bounding, 16) >> 12 & 1, "it has CAP_NET_ADMIN"


def test_secrets_are_in_memory_and_no_key_comes_unasked(target: Target) -> None:
    target.need(target.can.secrets, "secrets")
    os.environ["CONFORMANCE"] = value = os.urandom(16).hex()
    target.client.secrets.set("CONFORMANCE")
    with target.create(secrets="CONFORMANCE") as box:
        assert box.files.read_text("/run/secrets/CONFORMANCE") == value
        assert box.files.list("/run/secrets")[0].mode == 0o400
        assert " /run/secrets tmpfs " in box.files.read_text("/proc/self/mounts")
        with pytest.raises(FileNotFoundError):
            box.files.read(KEY_FILE)


def test_a_tunnel_to_a_port_that_is_closed_says_so(target: Target, box: Sandbox) -> None:
    target.need(target.can.ports, "ports")
    with pytest.raises(SandyardError, match="refused"), box.ports.connect(9):
        pass
