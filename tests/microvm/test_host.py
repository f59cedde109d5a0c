"""What a host needs, what it is told when it lacks that, and the rule about emulation."""

import asyncio
import os
import platform
import shlex
import shutil
import sys
from contextlib import nullcontext, suppress

import pytest

from sandyard.backends.contract import failed
from sandyard.backends.microvm import probe
from sandyard.backends.microvm.qemu import BootAssets, MachineSize
from support.engines import run
from support.harness import REPO, SANDYARD, refusal

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="QEMU has microVMs only for x86_64")

KERNEL_LIKE = bytes(0x202) + b"HdrS"


def checks_of(own, name="vm"):
    (backend,) = (each for each in own.client.backends() if each.name == name)
    return {check.name: check for check in backend.capabilities.checks}


def test_doctor_names_a_missing_kernel_and_qemu_with_their_remedies(own, table, scratch):
    own.configure(table(qemu="no-such-qemu"))
    _, envelope = own.json("doctor")
    remedies = {check["name"]: check["remedy"] for check in envelope["data"]["checks"] if not check["ok"]}
    assert (envelope["data"]["ready"], remedies["vm: kernel"]) == (False, "sandyard microvm kernel")
    assert remedies["vm: qemu"] == "sudo apt install qemu-system-x86"
    error = refusal(own.client.create)
    assert (error.subtype, error.effect, "no-such-qemu" in error.message) == ("backend_down", "none", True)

    (scratch / "vmlinuz").write_bytes(KERNEL_LIKE)
    assert own.cli("microvm", "kernel", "--file", scratch / "vmlinuz").returncode == 0
    assert "kernel" not in checks_of(own)
    (scratch / "vmlinuz").unlink()
    assert not checks_of(own)["kernel"].ok

    own.configure(table(kernel=scratch / "a b"))
    assert shlex.split(checks_of(own)["kernel"].remedy)[-2:] == ["--folder", str(scratch / "a b")]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--file", "missing"], "cannot read"),
        (["--file", "text"], "is no kernel"),
        (["--file", "kept/vmlinuz", "--folder", "kept"], "would be replaced"),
        (["--file", "kept/vmlinuz", "--modules", "kept"], "holds no kernel's modules"),
        (["--file", "kept/vmlinuz", "--folder", "."], "holds something else"),
        (["--file", "kept/vmlinuz", "--package", "linux"], "give --package, or else"),
        (["--package=-o=Dir=/"], "is not a package's name"),
    ],
)
def test_a_kernel_that_cannot_be_used_is_refused_and_nothing_is_lost(own, scratch, arguments, words):
    (scratch / "kept").mkdir()
    (scratch / "kept/vmlinuz").write_bytes(KERNEL_LIKE)
    (scratch / "text").write_text("text")
    code, envelope = own.json("microvm", "kernel", *arguments, cwd=scratch)
    assert (code, words in envelope["error"]["message"]) == (2, True), envelope
    assert ((scratch / "kept/vmlinuz").read_bytes(), list(own.home.glob("microvm/*"))) == (KERNEL_LIKE, [])


def test_a_complaint_of_apt_is_shown_even_if_it_is_not_utf_8(own, scratch):
    for name in ("apt-cache", "apt-get", "dpkg-deb"):
        (scratch / name).write_text("#!/bin/sh\nprintf 'kaputt \\377' >&2; exit 1")
        (scratch / name).chmod(0o755)
    error = own.json("microvm", "kernel", env={"PATH": str(scratch)})[1]["error"]
    assert (error["subtype"], "kaputt" in error["message"]) == ("kernel_unavailable", True)


@pytest.mark.parametrize(
    ("outcome", "left"),
    [(None, [b"new"]), (asyncio.CancelledError(), [b"old"]), (failed("it does not start"), [])],
    ids=["works", "cancelled", "fails"],
)
async def test_a_saved_state_gives_way_only_to_the_result_of_a_trial(scratch, monkeypatch, outcome, left):
    """With stand-ins for the machines."""
    (scratch / "kit").mkdir()
    host, assets, size = probe.Host(scratch, scratch), BootAssets(scratch, scratch / "kit", None), MachineSize(1, 256)
    assets.state(size).write_bytes(b"old")

    async def save(monitor, state):
        state.write_bytes(b"new")

    async def try_machine(assets, size, state=None):
        if state and outcome:
            raise outcome
        return probe.Trial()

    monkeypatch.setattr(probe.saving, "save", save)
    monkeypatch.setattr(host, "_booted", lambda *_: nullcontext("trial"))
    monkeypatch.setattr(host, "_try", try_machine)
    with suppress(asyncio.CancelledError):
        await host._try_emulation(assets, size)
    assert {path: path.read_bytes() for path in assets.folder.iterdir()} == {assets.state(size): data for data in left}


@pytest.mark.engines
def test_emulation_is_refused_unless_the_config_accepts_it(own, vms, table, kernel):
    own.configure(table(kernel=kernel, accept_emulation=None) + '[backends.local]\ndriver = "local"')
    for request in ({"isolation": "vm"}, {"backend": "vm"}):
        error = refusal(own.client.create, **request)
        assert (error.subtype, error.effect) == ("backend_down", "none")
        assert "emulation is no security boundary" in error.message
    with own.client.create(isolation="vm", fallback_class="container") as box:
        assert (box.latest.backend, box.latest.isolation, box.latest.fallback) == ("local", "container", True)

    (accepting,) = vms.client.backends()
    assert (accepting.capabilities.health, accepting.capabilities.maturity) == ("degraded", "preview")
    with vms.client.create(isolation="vm") as box:
        assert "emulation is no security boundary" in vms.cli("describe", box.id, "--report").stdout


@pytest.mark.engines
def test_kvm_is_tried_by_booting_once_and_not_by_each_server(own, table, kernel):
    if not os.path.exists("/dev/kvm"):
        pytest.skip("there is no /dev/kvm")
    own.configure(table(kernel=kernel, kvm=None, kvm_timeout=2, accept_emulation=None))
    first = checks_of(own)["kvm"]
    assert ("a machine booted under KVM" if first.ok else "a machine did not boot under KVM") in first.detail
    assert own.client.backends()[0].capabilities.health == ("ok" if first.ok else "down")
    trials = own.home / "microvm/sandboxes"
    last_trial = trials.stat().st_mtime_ns
    own.kill_server()
    assert (checks_of(own)["kvm"], trials.stat().st_mtime_ns, list(trials.iterdir())) == (first, last_trial, [])
    own.client.backends(refresh=True)
    assert trials.stat().st_mtime_ns > last_trial


@pytest.mark.engines
def test_a_kernel_without_its_modules_is_down_and_says_what_it_lacks(own, table, kernel, scratch):
    shutil.copy(kernel / "vmlinuz", scratch / "alone")
    assert own.cli("microvm", "kernel", "--file", scratch / "alone", "--folder", scratch / "mine").returncode == 0
    own.configure(table(kernel=scratch / "mine"))
    found = checks_of(own)["machine"]
    assert (found.ok, "virtio_blk" in found.detail, "warning" in found.detail) == (False, True, False), found
    assert f"--folder {scratch / 'mine'} &&" in found.remedy


@pytest.mark.engines
def test_an_ordinary_user_fetches_a_kernel_and_runs_a_machine(table, busybox, scratch):
    (scratch / "config.toml").write_text(table())
    shutil.copy(busybox, scratch / "base.tar")
    script = f"""
        sandyard() {{ {shlex.join(SANDYARD)} "$@"; }}
        trap 'sandyard image delete localhost/base:1 --yes >&2; sandyard server stop >&2' EXIT
        sandyard microvm kernel >&2
        sandyard image import {scratch}/base.tar localhost/base:1 >&2
        sandyard run --isolation vm -c 'stat -c %u /bin/busybox; uname -r'
    """
    as_user = sys.executable, REPO / "tests/support/other_host.py", "subordinate", scratch
    env = os.environ | {"SANDYARD_CONFIG": str(scratch / "config.toml")}
    owner, release = run(*as_user, "/bin/sh", "-ec", script, env=env, cwd="/").split()
    assert (owner, release.endswith("-cloud-amd64")) == ("0", True)
