"""Hosts other than the one that runs the tests: another user, a container, a restricted Ubuntu, a Mac."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys

import pytest

from sandyard.backends.local import checks
from support.harness import REPO, SANDYARD
from support.suite import QUICK, QUICKER, SUITE, passed

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can set up another kind of host")


def on_host(kind, scratch, *command):
    helper = [sys.executable, REPO / "tests/support/other_host.py", kind, scratch]
    return subprocess.run([*helper, *command], cwd=REPO, capture_output=True, text=True, timeout=900)


def sandyard_on(kind, scratch, *commands):
    """The envelope of each command."""
    sandyard = shlex.join(SANDYARD)
    script = "".join(f"{sandyard} -o json {command}; " for command in commands) + f"{sandyard} server stop >&2"
    done = on_host(kind, scratch, "/bin/sh", "-c", script)
    assert done.returncode == 0, done.stderr
    return map(json.loads, done.stdout.splitlines())


def failed_checks(envelope):
    return {check["name"]: check for check in envelope["data"]["checks"] if not check["ok"]}


def other_hosts(*root_marks):
    def skipped_without(program):
        return pytest.mark.skipif(not shutil.which(program) and not os.environ.get("CI"), reason=f"no {program}")

    kinds = [
        "ordinary",
        pytest.param("subordinate", marks=skipped_without("newuidmap")),
    ]
    kinds += [pytest.param(kind, marks=root_marks) for kind in ("no-idmap", "overlay-home")]
    return lambda test: needs_root(pytest.mark.timeout(900)(pytest.mark.parametrize("kind", kinds)(test)))


@other_hosts()
def test_the_sandbox_tests_pass_there_too(scratch, kind):
    tests = "tests/sandbox tests/server/test_lifecycle.py tests/images/test_import.py"
    if kind == "ordinary":
        tests += " tests/e2b_api/test_elsewhere.py::test_user_has_its_home_wherever_the_server_runs"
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
def test_doctor_says_what_an_ordinary_user_goes_without(scratch):
    [doctor] = sandyard_on("ordinary", scratch, "doctor")
    assert (doctor["data"]["ready"], set(failed_checks(doctor))) == (True, {"local: limits", "local: users"})
    for check in failed_checks(doctor).values():
        assert subprocess.run(["sh", "-n", "-c", check["remedy"]]).returncode == 0


@needs_root
@pytest.mark.parametrize(
    ("kind", "cause", "remedy"),
    [("container", "a container that forbids", "seccomp=unconfined"), ("ubuntu", "AppArmor", "apparmor_parser")],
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


@needs_root
@pytest.mark.parametrize("reserve", ["true", "rm $SANDYARD_HOME/store/reserve"])
def test_a_sandbox_that_fills_the_disk_can_be_deleted(scratch, reserve):
    top_up = "(cd $SANDYARD_HOME/local/sandboxes/*/fs && cat /dev/zero > rest)"
    fill = f"exec full -c 'cat /dev/zero > f; exit 3'; {reserve}; {top_up}"
    floor = """server status >&2; echo 'server.min_free_disk = "8M"' > $SANDYARD_HOME/config.toml"""
    _, _, filled, refused, deleted, run = sandyard_on(
        "small-disk", scratch, "list", floor, "create --name full", fill, "create", "delete full --yes", "run -- true"
    )
    assert (refused["error"]["subtype"], refused["error"]["effect"]) == ("disk_full", "none")
    assert (filled["data"]["exit_code"], deleted["data"]["state"]) == (3, "deleted")
    assert (deleted["data"]["cleanup"], run["data"]["exit_code"]) == ("confirmed", 0)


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


def test_a_mac_is_told_what_to_do(monkeypatch, scratch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    check = checks.unfit_host(scratch)
    assert (check.ok, "macOS" in check.detail, check.remedy.startswith("brew install")) == (False, True, True)


def test_doctor_runs_both_canaries_and_leaves_nothing(own):
    code, envelope = own.json("doctor")
    names = {check["name"] for check in envelope["data"]["checks"] if check["ok"]}
    assert (code, envelope["data"]["ready"], own.client.list()) == (0, True, [])
    assert names >= {"file canary", "command canary", "python", "cleanup"}


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ({"SANDYARD_HOME": "/etc/passwd"}, "server"),
        ({"SANDYARD_URL": "nonsense"}, "server"),
        ({"SANDYARD_CONFIG": "/no/such"}, "config"),
    ],
)
def test_doctor_exits_0_with_a_remedy_when_it_gets_nowhere(own, env, name):
    code, envelope = own.json("doctor", env=env)
    assert (code, envelope["data"]["ready"], bool(failed_checks(envelope)[name]["remedy"])) == (0, False, True)
