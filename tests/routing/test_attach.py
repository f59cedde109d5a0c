"""Attaching, on a folder of `host`. Each other driver's tests attach what that backend has."""

import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from sandyard import Client
from sandyard.testing.target import eventually
from support.harness import Served, refusal

HOST = '[backends.here]\ndriver = "host"\n'


@pytest.fixture(scope="module")
def here(module_scratch, new_home):
    with new_home(module_scratch / "attach") as own:
        own.configure(f'{HOST}[backends.local]\ndriver = "local"\n')
        yield own


@pytest.fixture
def project(scratch):
    (folder := scratch / "my project").mkdir()
    (folder / "notes").write_text("mine")
    return folder


def test_a_folder_is_used_reported_and_left_as_it_is(here, project):
    attached = here.cli("attach", "--backend", "here", str(project), "--name", "dev", "-e", "WHO=me", "-l", "a=b")
    box = here.client.connect("dev")
    assert attached.stdout.split() == [box.id]
    assert box.exec("cat notes; echo $WHO >made").stdout == "mine"
    sleeper = psutil.Process(int(box.exec("setsid sleep 600 >/dev/null 2>&1 & echo $!").stdout))
    report = box.report()
    info = report.sandbox
    assert (info.attached.native_id, info.attached.on_end, info.labels) == (str(project), "keep", {"a": "b"})
    assert (info.isolation, info.network, info.template, info.features) == ("none", "open", None, ["terminals"])
    assert [check.ok for check in report.canaries] == [True, True]
    assert f"{project} is then left as it is" in report.reaping
    assert [refusal(call).subtype for call in (box.stop, box.pause, box.snapshot)] == ["no_capability"] * 3
    assert refusal(box.stop).message == "an attached sandbox does not offer stop"

    here.client.stop_server()
    assert box.files.read("made") == b"me\n"
    assert box.delete().cleanup == "confirmed"
    assert "is left as it is" in box.events()[-1].message
    assert (sorted(path.name for path in project.iterdir()), sleeper.is_running()) == (["made", "notes"], False)


@pytest.mark.parametrize(("on_end", "remains"), [("keep", True), ("delete", False)])
def test_its_ttl_deletes_it_only_if_that_was_asked_for(here, project, on_end, remains):
    box = here.client.attach("here", project, ttl=1, on_end=on_end)
    eventually(lambda: box.info().cleanup == "confirmed")
    assert (box.latest.state, project.exists()) == ("expired", remains)


def test_deleting_it_at_the_end_needs_a_yes_and_a_cancel_keeps_it(here, project):
    code, answer = here.json("attach", "--backend", "here", str(project), "--on-end", "delete")
    assert (code, answer["error"]["subtype"]) == (10, "destructive")
    assert here.client.attach("here", project, on_end="delete").cancel().cleanup == "confirmed"
    assert (project / "notes").read_text() == "mine"


@pytest.mark.long
def test_the_command_line_says_what_would_become_of_it(here, project):
    with here.client.attach("here", project) as box:
        assert "then detach" in here.cli("describe", box.id).stdout
        assert f"but not {project}" in here.cli("delete", "--all").stderr
    with here.client.attach("here", project, on_end="delete") as box:
        assert f"and {project} itself" in here.cli("delete", "--all").stderr
        assert f"leaves {project} as it is" in here.cli("cancel", box.id).stderr


@pytest.mark.long
def test_a_cancel_that_a_full_disk_cannot_record_deletes_nothing(here, project):
    refuse = """CREATE TRIGGER refuse BEFORE UPDATE ON sandboxes WHEN NEW.state = 'cancelled'
        BEGIN SELECT abs(-9223372036854775807 - 1); END"""  # an overflow is an error of a full disk's class
    box = here.client.attach("here", project, on_end="delete")
    with closing(sqlite3.connect(here.home / "store/sandyard.db")) as db:
        db.execute(refuse)
        try:
            assert refusal(box.cancel).subtype == "database"
        finally:
            db.execute("DROP TRIGGER refuse")
    assert (box.cancel().cleanup, project.exists()) == ("confirmed", True)


@pytest.mark.long
@pytest.mark.parametrize("clear", [shutil.rmtree, lambda path: path.rename(path.with_name("old"))])
def test_another_folder_that_has_taken_its_path_is_not_deleted(here, project, clear):
    box = here.client.attach("here", project, on_end="delete")
    clear(project)
    project.mkdir()
    assert (box.delete().cleanup, project.exists()) == ("confirmed", True)


@pytest.mark.long
def test_a_link_that_has_taken_its_path_is_not_followed(here, project):
    box = here.client.attach("here", project, on_end="delete")
    project.symlink_to(project.rename(project.with_name("moved")))
    assert (box.delete().cleanup, (project / "notes").read_text()) == ("confirmed", "mine")


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount")
def test_what_is_mounted_in_a_folder_is_not_deleted_with_it(own, project):
    (data := project.with_name("data")).mkdir()
    (data / "precious").touch()
    (project / "data").mkdir()
    own.configure(HOST)
    script = """
        sandyard() { "$0" -m sandyard "$@"; }
        sandyard attach --backend here "$1" --on-end delete --yes --name dev
        mount --bind "$2" "$1/data"
        sandyard delete dev --yes
        sandyard attach --backend here "$1/data" --on-end delete --yes
        sandyard server stop"""
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, project, data]
    said = subprocess.run(command, env=own.env, capture_output=True, text=True).stderr
    assert ((data / "precious").exists(), (project / "notes").exists()) == (True, True)
    assert "its cleanup is unknown" in said
    assert f"something is mounted at {project}/data" in said
    own.client.list()  # this server sees no such mount
    eventually(lambda: not project.exists())


def test_a_sandbox_that_breaks_deletes_nothing(here, project):
    box = here.client.attach("here", project, on_end="delete")
    psutil.Process(int(box.exec("echo $PPID; sleep 600 >/dev/null 2>&1 &").stdout)).parent().kill()  # its guest
    eventually(lambda: box.info().cleanup == "confirmed")
    assert (box.latest.state, project.exists()) == ("failed", True)


@pytest.mark.long
def test_one_that_broke_while_no_server_ran_is_not_deleted_after_its_ttl(here, project):
    box = here.client.attach("here", project, on_end="delete", ttl=3)
    guest = psutil.Process(int(box.exec("echo $PPID; sleep 600 >/dev/null 2>&1 &").stdout)).parent()
    here.kill_server()
    guest.kill()
    eventually(lambda: time.time() > box.latest.expires_at.timestamp())
    eventually(lambda: box.info().cleanup == "confirmed")
    assert (box.latest.state, project.exists()) == ("failed", True)


def test_an_attach_whose_canary_fails_deletes_nothing(own, project):
    (project / "echo").write_text("#!/bin/sh\necho something else\n")
    (project / "echo").chmod(0o755)
    own.configure(f'{HOST}path = "{project}"')
    error = refusal(own.client.attach, "here", project, on_end="delete")
    assert "command canary failed" in error.message
    box = own.client.connect(error.sandbox_id)
    eventually(lambda: box.info().cleanup == "confirmed")
    assert (box.latest.state, "is left as it is" in box.events()[-1].message, project.exists()) == (
        "failed",
        True,
        True,
    )


def test_commands_start_in_a_folder_that_cannot_be_written_to(here):
    with here.client.attach("here", "/proc/sys") as box:
        assert (box.exec("pwd").stdout, [check.ok for check in box.report().canaries]) == ("/proc/sys\n", [True, True])


def test_it_is_attached_once_under_any_of_its_names(here, project):
    (link := project.with_name("link")).symlink_to(project)
    with here.client.attach("here", link, request_id="once") as box:
        assert box.latest.attached.native_id == str(project)
        assert here.client.attach("here", link, request_id="once").id == box.id
        assert f"attached already, as {box.id}" in refusal(here.client.attach, "here", f"{project}/.").message
    here.client.attach("here", project).delete()


def test_what_cannot_be_attached_is_refused_with_the_reason(here, project):
    for backend, native_id, on_end, subtype, words in [
        ("here", project / "none", "keep", "resource_not_found", "nothing named"),
        ("here", project / "notes", "keep", "not_attachable", "not a folder"),
        ("here", "relative", "keep", "not_attachable", "whole path"),
        ("here", here.home, "keep", "not_attachable", "own state"),
        ("here", here.home.parent, "delete", "not_attachable", "cannot be deleted"),
        ("here", "/a\0b", "keep", "bad_request", "native_id"),
        ("local", project, "keep", "no_capability", "nothing that can be attached"),
        ("hear", project, "keep", "unknown_backend", "here"),
    ]:
        error = refusal(here.client.attach, backend, native_id, on_end=on_end)
        assert (error.subtype, error.effect, words in error.message) == (subtype, "none", True), error.message


def test_policy_and_price_apply_to_it_as_it_is(own, project):
    own.configure(f'[policy]\nmin_isolation = "container"\n{HOST}')
    assert refusal(own.client.attach, "here", project).subtype == "min_isolation"
    own.configure(f'{HOST}price = {{ per_hour = "1", unit = "USD" }}\n')
    assert refusal(own.client.attach, "here", project).subtype == "billing_resource"
    with own.client.attach("here", project, confirm=True) as box:
        assert box.latest.billable


def test_a_tenants_own_admin_cannot_attach(own, project):
    own.configure(HOST)
    with Served(own) as served, Client(served.url, served.key("team", role="admin").key) as admin:
        assert "admin of all tenants" in refusal(admin.attach, "here", project).message
