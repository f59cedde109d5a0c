"""Folders of the host in a sandbox."""

import os

import pytest

from support.harness import refusal

OWNER = 4321 if os.geteuid() == 0 else os.geteuid()


@pytest.fixture
def checkout(scratch):
    (folder := scratch / "checkout").mkdir()
    (folder / "a.txt").write_text("one\n")
    for path in (folder, folder / "a.txt"):
        os.chown(path, OWNER, -1)
    return folder


def writable(client, checkout, **request):
    try:
        return client.create(mounts=f"{checkout}:/src:rw", **request)
    except Exception as error:
        if "cannot ID-map" in str(error):
            pytest.skip("this host cannot ID-map a mount")
        raise


def test_a_folder_is_read_only_unless_asked(shared, checkout):
    with shared.client.create(mounts=f"{checkout}:/src") as box:
        (checkout / "b.txt").write_text("two\n")
        assert box.exec("cat /src/*.txt").stdout == "one\ntwo\n"
        assert "Read-only" in box.exec("echo x >>/src/a.txt; mkdir /src/new").stderr
        assert (checkout / "a.txt").read_text() == "one\n"
        assert box.latest.host_mounts == [f"{checkout}:/src:read"]


def test_what_a_sandbox_writes_is_the_folders_owners(shared, checkout):
    with writable(shared.client, checkout) as box:
        box.exec("cd /src && test -O a.txt && echo more >>a.txt && mkdir new && touch new/f", check=True)
        box.exec("chown -R 1000:1000 /src; chown 200123 /src/new")
    assert {path.stat().st_uid for path in (checkout, *checkout.rglob("*"))} == {OWNER}
    assert (checkout / "a.txt").read_text() == "one\nmore\n"


def test_a_mount_comes_back_at_a_resume_but_is_in_no_fork(shared, checkout):
    with writable(shared.client, checkout) as box:
        with box.fork() as fork:
            assert fork.exec("ls -A /src").stdout == ""
        if "stop" in box.latest.features:
            box.stop()
            box.resume()
        assert box.files.read_text("/src/a.txt") == "one\n"
    assert [path.name for path in checkout.iterdir()] == ["a.txt"]


def test_what_cannot_be_mounted_is_named(shared, checkout):
    os.mkfifo(checkout / "pipe")
    for source, why in [
        (checkout / "missing", "No such file"),
        (checkout / "pipe", "only folders and regular files"),
        (shared.home, "state folder"),
        (shared.home.parent, "state folder"),
        ("/proc/sys", "kernel"),
    ]:
        assert why in refusal(shared.client.create, mounts={"source": source, "path": "/src"}).message


def test_a_key_mounts_only_what_the_config_allows(served, checkout, scratch):
    agent = served.client()
    assert refusal(agent.create, mounts=f"{checkout}:/src").subtype == "host_mounts"
    served.own.configure(f'[policy.unless_approved]\nhost_mounts = ["{checkout}"]\n')
    assert refusal(agent.create, mounts=f"{checkout}:/src").subtype == "host_mounts"
    served.own.configure(f'[tenants.acme.policy]\nhost_mounts = ["{checkout}"]\n')
    with agent.create(mounts=f"{checkout}:/src") as box:
        assert box.files.read_text("/src/a.txt") == "one\n"
    for client, mount in ((agent, f"{checkout}:/src:rw"), (served.client("other"), f"{checkout}:/src")):
        assert refusal(client.create, mounts=mount).subtype == "host_mounts"
    # The SDK would resolve these paths itself.
    (checkout / "out").symlink_to(scratch)
    post = agent._transport.call_json
    climbing = refusal(post, "sandbox_id", "POST", "/sandboxes", body={"mounts": f"{checkout}/../:/src"})
    assert climbing.subtype == "host_mounts"
    linked = refusal(post, "sandbox_id", "POST", "/sandboxes", body={"mounts": f"{checkout}/out:/src"})
    assert "symbolic link" in linked.message


def test_the_command_line_takes_dockers_habits(shared, checkout):
    done = shared.cli("run", "--rm", "--mount", ".:/src:ro", "--", "cat", "/src/a.txt", cwd=checkout)
    assert done.stdout == "one\n"
    assert f"--mount {checkout}:/src" in shared.cli("run", "-v", f"{checkout}:/src", "--", "true").stderr
