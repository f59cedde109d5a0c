"""Hosts other than the one that runs the tests: another user, a container, a restricted Ubuntu, a Mac."""

import os
import platform
import secrets
import shlex
import shutil
import subprocess
import sys

import pytest

from sandyard.backends.linux import checks
from support.harness import SANDYARD
from support.hosts import failed_checks, needs_root, on_host, sandyard_on
from support.suite import QUICK, QUICKER, SUITE, passed

IN_CONTAINER = sys.platform == "linux" and checks._in_container()


def other_hosts(*root_marks):
    def skipped_without(program):
        return pytest.mark.skipif(not shutil.which(program) and not os.environ.get("CI"), reason=f"no {program}")

    kinds = [
        "ordinary",
        pytest.param("subordinate", marks=skipped_without("newuidmap")),
    ]
    kinds += [pytest.param(kind, marks=root_marks) for kind in ("no-idmap", "overlay-home")]
    on_each = pytest.mark.parametrize("kind", kinds)
    return lambda test: needs_root(pytest.mark.matrix(pytest.mark.timeout(900)(on_each(test))))


@other_hosts()
def test_the_sandbox_tests_pass_there_too(scratch, kind):
    tests = "tests/sandbox tests/server/test_lifecycle.py tests/images/test_import.py"
    if kind == "ordinary":
        tests += " tests/e2b_api/test_elsewhere.py::test_user_has_its_home_wherever_the_server_runs"
    if kind in ("ordinary", "subordinate"):
        tests += " tests/stacks/test_networks.py tests/stacks/test_services.py"
    if kind == "overlay-home":  # where files count as memory
        tests = "tests/sandbox/test_isolation.py tests/sandbox/test_commands.py tests/images/test_import.py"
    pytest_there = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *QUICK]
    done = on_host(kind, scratch, *pytest_there, *tests.split())
    assert passed(done) > 50
    assert ("no subordinate IDs" in done.stdout) == (kind == "ordinary")


@other_hosts(pytest.mark.long)
def test_the_conformance_suite_passes_there_too(scratch, kind):
    assert passed(on_host(kind, scratch, *SUITE, *(QUICK if kind == "subordinate" else QUICKER))) > 75


@needs_root
@pytest.mark.parametrize("kind", ["ordinary", "nameless"])
def test_doctor_says_what_an_ordinary_user_goes_without(scratch, kind):
    [doctor] = sandyard_on(kind, scratch, "doctor")
    assert (doctor["data"]["ready"], set(failed_checks(doctor))) == (True, {"local: limits", "local: users"})
    for check in failed_checks(doctor).values():
        assert subprocess.run(["sh", "-n", "-c", check["remedy"]]).returncode == 0


@needs_root
@pytest.mark.parametrize(
    ("kind", "cause", "remedy"),
    [
        ("container", "a container that forbids", "seccomp=unconfined"),
        ("ubuntu", "AppArmor", "apparmor_parser"),
        ("covered-proc", "/proc/cmdline", "systempaths=unconfined" if IN_CONTAINER else "mount -t proc"),
    ],
)
def test_a_host_that_forbids_namespaces_gets_the_cause_and_a_remedy_but_no_weaker_sandbox(scratch, kind, cause, remedy):
    doctor, run, listed = sandyard_on(kind, scratch, "doctor", "run -- true", "list --all")
    check = failed_checks(doctor)["local: namespaces"]
    assert (doctor["ok"], doctor["data"]["ready"]) == (True, False)
    assert (cause in check["detail"], remedy in check["remedy"]) == (True, True)
    assert (cause in run["error"]["message"], run["error"]["hint"]["command"]) == (True, check["remedy"])
    assert listed["data"]["items"] == []


@needs_root
def test_settings_and_private_files_among_the_hosts_programs_stay_hidden(scratch):
    [run] = sandyard_on("secrets-in-usr", scratch, "run -c 'cd /usr/local; cat etc/npmrc share/private share/public'")
    assert run["data"]["stdout"] == "share/public\n"


# /usr cannot be given other files and still be ID-mapped, so the test's own go to /lib32, which `base` treats alike.
WITH_OWN_LIB32 = """
set -e
mkdir "$1/root"; mount -t tmpfs -o mode=755 tmpfs "$1/root"; mount --make-unbindable "$1/root"; cd "$1/root"
for path in /*; do
    if [ "$path" = /lib32 ]; then continue; elif [ -L "$path" ]; then cp -P "$path" .
    elif [ -d "$path" ]; then mkdir ".$path"; mount --rbind "$path" ".$path"; fi
done
mkdir lib32 old; mount --bind "$1/programs" lib32; mount --make-private .; pivot_root . old; umount -l /old
set +e
"""


@needs_root
def test_the_hosts_root_only_files_cannot_be_read_though_its_public_ones_can_be_changed(scratch):
    for name, mode in (("public", 0o644), ("private", 0o600), ("group", 0o640), ("shut/inner", 0o644)):
        (file := scratch / "programs" / name).parent.mkdir(exist_ok=True)
        file.write_text(f"{name}\n")
        file.chmod(mode)
    (scratch / "programs/shut").chmod(0o700)
    attempts = (
        "cd /lib32; cat private group shut/inner late; ls shut; chmod 644 private; mv group moved; ln late linked; "
        "cat private moved linked; echo changed >> public; cat public"
    )
    sandyard = shlex.join(SANDYARD)
    script = f"""{WITH_OWN_LIB32}
        {sandyard} create --name box >&2; (umask 077; echo late > /lib32/late)
        {sandyard} exec box -c '{attempts}'; {sandyard} delete box --yes >&2; {sandyard} server stop >&2"""
    done = on_host("plain", scratch, "/bin/sh", "-c", script, "sh", scratch)
    assert done.stdout == "public\nchanged\n", done.stderr


@needs_root
@pytest.mark.parametrize("reserve", ["true", "rm $SANDYARD_HOME/store/reserve"])
def test_a_sandbox_that_fills_the_disk_can_be_deleted(scratch, reserve):
    top_up = "(cd $SANDYARD_HOME/local/sandboxes/*/fs && cat /dev/zero > rest)"
    fill = f"exec full -c 'cat /dev/zero > f; sleep 60'; {reserve}; {top_up}"
    floor = """server status >&2; echo 'server.min_free_disk = "8M"' > $SANDYARD_HOME/config.toml"""
    _, _, filled, refused, deleted, run = sandyard_on(
        "small-disk", scratch, "list", floor, "create --name full", fill, "create", "delete full --yes", "run -- true"
    )
    assert (refused["error"]["subtype"], refused["error"]["effect"]) == ("disk_full", "none")
    assert (filled["data"]["status"], deleted["data"]["state"]) == ("out_of_disk", "deleted")
    assert (deleted["data"]["cleanup"], run["data"]["exit_code"]) == ("confirmed", 0)


@pytest.mark.matrix
@needs_root
@pytest.mark.parametrize("how", ["stop", "expiry"])
def test_stopped_files_survive_a_power_cut(scratch, how):
    """A copy of the mounted disk holds only what has really been written to it."""
    subprocess.run(["mkfs.ext4", "-q", scratch / "disk.img", "400M"], check=True, capture_output=True)
    cut = f"cp --sparse=always {scratch}/disk.img {scratch}/cut.img"
    wait = "flock -w 60 $SANDYARD_HOME/local/sandboxes/* true"  # for its launcher's end
    created, written, _ = sandyard_on(
        "next-boot",
        scratch,
        f"create --name kept --on-expiry stop --ttl {600 if how == 'stop' else 6}",
        "exec kept -c 'head -c 3000000 /dev/urandom | tee /usr/local/bin/f > f; rm /etc/profile; sha256sum < f'",
        f"stop kept; {cut}" if how == "stop" else f"server stop; {wait}; {cut}",
    )
    assert created["error"] is None
    (scratch / "cut.img").replace(scratch / "disk.img")
    check = "exec kept -c 'cmp f /usr/local/bin/f && ! test -e /etc/profile && sha256sum < f'"
    resumed, read, deleted = sandyard_on("next-boot", scratch, "resume kept --ttl 10m", check, "delete kept --yes")
    assert resumed["error"] is None
    assert (read["data"]["stdout"], deleted["data"]["cleanup"]) == (written["data"]["stdout"], "confirmed")


BOOT_EACH_AGAIN = """
import asyncio, os, pathlib
from sandyard.backends.contract import Installation
from sandyard.backends.local.driver import LocalDriver
from sandyard.model.plane import Context, Instance
from sandyard.model.request import SandboxRequest

async def main(home=pathlib.Path(os.environ["SANDYARD_HOME"])):
    driver = LocalDriver(Installation("", home / "local", home / "blobs"), LocalDriver.Options())
    for name in await driver.owned():
        try:
            before = Instance.model_construct(limits=driver.default_limits)
            instance = await driver.stopping.resume(name, SandboxRequest(), before)
            plane = await driver.connect(name, instance)
            print(*(entry.name for entry in await plane.entries(Context("0", "/"), "/workspace", None, 9)))
        finally:
            await driver.delete(name)

asyncio.run(main())
"""


@needs_root
def test_fsync_reaches_the_disk_wherever_files_outlive_their_sandbox(scratch):
    """The power is cut while the sandboxes run. Afterwards each boots again, the one with a volatile overlay too."""
    subprocess.run(["mkfs.ext4", "-q", scratch / "disk.img", "800M"], check=True, capture_output=True)
    (scratch / "data").mkdir()
    (scratch / "data/first").touch()
    places = [("kept", "/workspace"), ("kept", "/usr/lib"), ("again", "/workspace"), ("plain", "/v"), ("plain", "/d")]
    words = [secrets.token_hex(8) for _ in places]
    writes = [
        f"exec {name} -c 'echo {word} | dd of={folder}/synced conv=fsync && sync {folder}'"
        for (name, folder), word in zip(places, words, strict=True)
    ]
    envelopes = sandyard_on(
        "next-boot",
        scratch,
        "volume create v",
        f"dataset create d --from {scratch}/data",
        "create --name kept --on-expiry stop",
        "create --name plain --volume v:/v --dataset d:/d:write:none",
        *("create --name again", "stop again", "resume again --ttl 10m"),
        *writes,
        f"list; cp --sparse=always {scratch}/disk.img {scratch}/cut.img",
        *("delete kept --yes", "delete plain --yes --discard", "delete again --yes"),
    )
    assert [envelope["error"] for envelope in envelopes if envelope["error"]] == []
    (scratch / "cut.img").replace(scratch / "disk.img")
    found = on_host("next-boot", scratch, "/bin/sh", "-c", "find $SANDYARD_HOME -name synced -exec cat {} +")
    assert sorted(found.stdout.split()) == sorted(words)
    done = on_host("next-boot", scratch, sys.executable, "-c", BOOT_EACH_AGAIN)
    assert (done.returncode, done.stdout.split()) == (0, ["synced", "synced"]), done.stderr


def test_a_mac_is_told_what_to_do(monkeypatch, scratch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    check = checks.host_problem(scratch)
    assert (check.ok, "macOS" in check.detail, check.remedy.startswith("brew install")) == (False, True, True)


def test_doctor_runs_both_canaries_and_leaves_nothing(own):
    code, envelope = own.json("doctor")
    names = {check["name"] for check in envelope["data"]["checks"] if check["ok"]}
    assert (code, envelope["data"]["ready"], own.client.list()) == (0, True, [])
    assert names >= {"file canary", "command canary", "python", "cleanup"}


@pytest.mark.parametrize(
    ("env", "name", "remedy"),
    [
        ({"SANDYARD_HOME": "/etc/passwd"}, "server", "export SANDYARD_HOME"),
        ({"SANDYARD_URL": "nonsense"}, "server", "unset SANDYARD_URL"),
        ({"SANDYARD_URL": "http://127.0.0.1:1"}, "server", "unset SANDYARD_URL"),
        ({"SANDYARD_CONFIG": "/no/such"}, "config", "EDITOR"),
    ],
)
def test_doctor_exits_0_with_a_remedy_when_it_gets_nowhere(own, env, name, remedy):
    code, envelope = own.json("doctor", env=env)
    assert (code, envelope["data"]["ready"], remedy in failed_checks(envelope)[name]["remedy"]) == (0, False, True)
