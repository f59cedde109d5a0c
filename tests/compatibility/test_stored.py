"""What each release stored opens whole, and still works."""

import shutil

import pytest

from sandyard import ErrorCode, __version__
from sandyard.backends.linux.ids import IdMode
from sandyard.binaries import host_arch
from sandyard.tasks import read_report, resume_task
from sandyard.testing.target import eventually
from support.folders import contents
from support.harness import refusal
from support.releases import PLAIN, QUESTIONS, RELEASES, differences, plain, restored, with_key
from support.tasks import assert_honest, statuses

YEAR = 365 * 86400


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def old(release, session_scratch):
    """The tests share it, so `answers` and `reports` are taken before any changes it."""
    (root := session_scratch / f"release-{release.name}").mkdir()
    with restored(release, root) as own:
        own.answers = {name: plain(QUESTIONS[name](own.client)) for name in own.expected["answers"]}
        own.reports = {name: plain(read_report(root / name)) for name in own.expected["reports"]}
        yield own
    shutil.rmtree(root)


def test_this_version_has_a_recording():
    assert __version__ in [path.name for path in RELEASES], "run scripts/record-release"


def test_every_answer_is_as_it_was(old):
    assert differences(old.expected["answers"], old.answers) == []
    assert differences(old.expected["reports"], old.reports) == []


def test_a_lost_or_changed_fact_is_a_difference_and_a_new_field_is_none():
    was = {"items": [{"id": "a", "cost": None}]}
    assert differences(was, {"items": [{"id": "a", "cost": None, "new": 1}]}) == []
    for items in ([], [{"id": "a"}], [{"id": "b", "cost": None}], was["items"] * 2):
        assert len(differences(was, {"items": items})) == 1


def test_keys_open_what_they_did(old):
    keys = old.expected["keys"]
    with with_key(old, keys["viewer"]) as viewer, with_key(old, keys["revoked"]) as revoked:
        assert viewer.connect("kept").info().labels == {"team": "evals"}
        assert refusal(viewer.create).code == ErrorCode.PERMISSION_DENIED
        assert refusal(revoked.list).code == ErrorCode.UNAUTHENTICATED


def test_a_stopped_sandbox_resumes_and_its_requests_do_not_act_again(old):
    request = {"name": "kept", "labels": {"team": "evals"}, "env": {"GREETING": "héllo"}, "request_id": "create-1"}
    (box := old.client.connect("kept")).resume()
    assert old.client.create(**request, **PLAIN).id == box.id
    assert refusal(old.client.create, **request, **PLAIN, ttl=5).code == ErrorCode.CONFLICT

    again = box.exec("echo once >> count; echo $GREETING; echo warning >&2; exit 3", request_id="exec-1")
    assert (again.exit_code, again.stdout, again.stderr) == (3, "héllo\n", "warning\n")
    assert box.exec("cat count note.txt; echo $GREETING").stdout == "once\nwritten before the stophéllo\n"


def test_rulings_hold_and_a_secret_unseals(old):
    with with_key(old, old.expected["keys"]["agent"]) as ada:
        assert refusal(ada.create, ttl="3h", request_id="waiting", **PLAIN).code == ErrorCode.APPROVAL_REQUIRED
        assert "too long" in refusal(ada.create, ttl="3h", request_id="denied", **PLAIN).message
        with ada.create(ttl="3h", request_id="approved", **PLAIN) as box:
            assert box.exec('test "$PASSWORD" = an-example-value', secrets="PASSWORD").exit_code == 0


def need_same_arch(old):
    if old.expected["arch"] != host_arch():
        pytest.skip(f"its image is for {old.expected['arch']}")


def test_a_template_starts_with_its_snapshot_and_image_and_mounts_a_dataset(old):
    need_same_arch(old)
    with old.client.create(template="ready", datasets="sales:/data:read:1") as box:
        found = [box.files.read_text(path) for path in ("/etc/motd", "state", "/data/sales.csv")]
    assert found == ["from the image", "from the snapshot", "north,1\n"]


def test_local_has_its_volume_and_its_stopped_sandboxs_files(old):
    need_same_arch(old)
    before = set(old.home.glob("local/folders/*/vol_*/"))
    old.client.volumes.create("probe")
    [made] = set(old.home.glob("local/folders/*/vol_*/")) - before
    if IdMode(made.parent.name) != IdMode(old.expected["ids"]):
        pytest.skip(f"they were made with {old.expected['ids']} user IDs, which this host does not give")
    with old.client.create(image="tiny:1", volumes="cache:/cache") as box:
        assert box.files.read_text("/cache/entry") == "from the volume"
    (box := old.client.connect("shelved")).resume()
    assert box.files.read_text("/etc/motd") == "changed before the stop"


def test_a_finished_task_gives_its_report_again(old):
    report = resume_task(out := old.root / "finished", client=old.client)
    assert differences(old.expected["reports"]["finished"], plain(report)) == []
    assert_honest(report, out)


def test_an_interrupted_task_goes_on_and_repeats_no_external_stage(old):
    report = resume_task(out := old.root / "interrupted", client=old.client)
    assert (report.outcome, statuses(report)) == ("succeeded", ["succeeded"] * 3), report.summary
    assert contents(out / "artifacts") == {"out": b"input\nfinished\n"}
    commands = [each.command for each in old.client.connect(report.sandbox_id).processes()]
    assert ("cat in > out" in commands, "echo announced" in commands) == (True, False)


def test_years_later_only_what_had_a_term_is_gone(release, scratch):
    with restored(release, scratch, later=10 * YEAR) as old:
        eventually(lambda: old.client.list() == [])  # the stopped ones were kept for a week
        lasting = "secrets", "snapshots", "templates", "versions", "volumes"
        for name in lasting:
            assert differences(old.expected["answers"][name], plain(QUESTIONS[name](old.client)), name) == []
        for version, more in ((1, {}), (2, {"more.csv": b"south,2\n"})):
            old.client.datasets.download("sales", folder := scratch / f"sales-{version}", version=version)
            assert contents(folder) == {"sales.csv": b"north,1\n"} | more
