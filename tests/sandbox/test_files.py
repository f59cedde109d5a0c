import os
import stat

import pytest

from sandyard.testing.target import peak_growth


def test_a_download_never_writes_through_a_link_that_a_sandbox_sent(box, scratch):
    decoy = scratch / "decoy"
    decoy.mkdir()
    (decoy / "file").write_text("untouched")
    box.exec(f"ln -s {decoy} folder; ln -s {decoy}/file file", check=True)
    box.files.download(".", scratch / "out", unsafe_links=True)
    box.exec("rm folder file; mkdir folder; echo evil | tee folder/file file", check=True)
    for remote, local in ((".", "out"), ("folder", "out/folder"), ("file", "out/file")):
        with pytest.raises(OSError, match="a link is there"):
            box.files.download(remote, scratch / local)
    assert ((decoy / "file").read_text(), (scratch / "out/file").is_symlink()) == ("untouched", True)


def test_a_download_drops_setuid_bits_and_names_what_it_skipped(box, scratch):
    box.exec("touch tool; chmod 6755 tool; mkfifo pipe", check=True)
    assert box.files.download(".", scratch / "out").skipped == ["pipe"]
    assert stat.S_IMODE((scratch / "out/tool").stat().st_mode) == 0o755


def test_a_folder_moves_to_another_file_system_and_a_device_is_no_file(box):
    box.exec("mkdir -p a/b; touch a/b/f; ln -s /usr a/usr", check=True)
    box.files.move("a", "/dev/shm/a")
    assert (box.files.list(), [entry.name for entry in box.files.find("*", "/dev/shm")]) == ([], ["a", "b", "f", "usr"])
    box.files.remove("/dev/shm/a", recursive=True)
    assert (box.files.list("/dev/shm"), box.files.stat("/usr/bin").is_dir) == ([], True)
    with pytest.raises(OSError, match="a device"):
        box.files.read("/dev/zero")


@pytest.mark.heavy
def test_large_files_and_output_take_flat_memory_and_disk_in_the_guest(shared, box):
    guest = shared.launcher_of(box).children()[0]
    with peak_growth(guest.pid) as growth:
        box.files.write("large", (bytes(1 << 20) for _ in range(256)))
        assert sum(map(len, box.files.stream("large"))) == box.exec("cat large").stdout_size == 256 << 20
        assert growth() < 16 << 20
    if os.geteuid() == 0:  # only root can look into the guest
        held = [f"/proc/{guest.pid}/fd/{fd}" for fd in os.listdir(f"/proc/{guest.pid}/fd")]
        assert sum(os.stat(path).st_size for path in held if "deleted" in os.readlink(path)) == 16 << 20


def test_a_read_only_file_stops_its_owners_write_but_not_an_upload(box, scratch, needs_users):
    box.files.write("kept", "old", mode=0o444, user="user")
    with pytest.raises(PermissionError):
        box.files.write("kept", "new", user="user")
    assert box.files.read("kept") == b"old"
    (scratch / "new").write_text("new")
    box.files.upload(scratch / "new", "kept", user="user")
    assert box.files.read("kept") == b"new"
