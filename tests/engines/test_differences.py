"""Runs the same probes in one image on Docker and on `local`. docs/from-docker.md must list each difference."""

import re
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from support.engines import debian_root, run
from support.harness import REPO, installation, refusal

pytestmark = [pytest.mark.engines, pytest.mark.timeout(600)]

PROBES = Path(__file__).with_name("probes")
IMAGE = "localhost/probed:1"
DOCKERFILE = r"""
FROM debian:probed
RUN apt-get update && apt-get install -y --no-install-recommends cron iputils-ping libcap2-bin sudo tcpdump
RUN useradd -m -u 1001 ada && echo 'ada ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ada && echo root:secret | chpasswd \
 && cp /bin/ping /usr/local/bin/plain-ping && cp /bin/cat /usr/local/bin/reader && mkdir -pm777 /movable/a \
 && chmod 777 /movable && touch /high && chown 200123:1000770000 /high
USER ada
RUN sudo setcap cap_dac_override=+ep /usr/local/bin/reader
COPY probes /probes
WORKDIR /tmp
"""


@pytest.fixture(scope="module")
def home(module_scratch):
    shutil.copytree(PROBES, probes := module_scratch / "context/probes")
    run("cc", "-static", "-Wall", "-Werror", probes / "kernel.c", "-o", probes / "kernel")
    run(
        "cc",
        "-m32",
        "-static",
        "-nostdlib",
        "-Wall",
        "-Werror",
        "-fno-stack-protector",
        probes / "i386.c",
        "-o",
        probes / "i386",
    )
    (probes.parent / "Dockerfile").write_text(DOCKERFILE)
    with installation(module_scratch / "home") as made:
        made.client.images.import_(debian_root(), "debian:probed")
        made.client.images.build(probes.parent, IMAGE, allow="package-indexes")
        yield made


def facts_of(text):
    header = Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h").read_text()
    names = {f"call.{number}": f"call.{name}" for name, number in re.findall(r"__NR_(\w+) (\d+)", header)}
    return {names.get(name, name): value.strip() for name, value in (line.split("\t") for line in text.splitlines())}


def listed():
    """The patterns in the last column of the page's tables."""
    rows = (line for line in (REPO / "docs/from-docker.md").read_text().splitlines() if line.startswith("|"))
    return {
        name for row in rows for name in re.findall(r"<sub>(.*?)</sub>", row) for name in re.findall("`(.*?)`", name)
    }


def test_every_difference_from_docker_is_listed(home, docker, module_scratch):
    home.client.images.export(IMAGE, archive := module_scratch / "image.tar")
    docker.docker("load", "--input", archive)
    container = docker.docker("run", "--detach", "--rm", "--network", "none", IMAGE, "sleep", "600").strip()
    different, probed = {}, set()
    try:
        with home.client.create(image=IMAGE, start=["sleep", "600"]) as box:
            for user in ("root", "ada"):
                theirs = facts_of(docker.docker("exec", "--user", user, container, "bash", "/probes/all.sh"))
                ours = facts_of(box.exec(["bash", "/probes/all.sh"], user=user, check=True).stdout)
                probed |= theirs.keys() | ours.keys()
                different |= {
                    name: (user, theirs.get(name), ours.get(name))
                    for name in probed
                    if theirs.get(name) != ours.get(name)
                }
                # Two failures are no difference, so the probes that matter most must also be seen to work.
                assert [ours[name] for name in ("sudo", "su", "i386", "high_ids.image")] == [
                    "0",
                    "0",
                    "42",
                    "200123:1000770000",
                ]
                assert {ours[name] for name in ("crontab", "ping.without_capability", "file_capabilities.used")} == {
                    "works"
                }
                assert user != "root" or (ours["tcpdump"], ours["high_ids.tar"]) == ("works", "200123")
                assert ours["i386.unshare"] == "1"
    finally:
        docker.docker("kill", container)
        docker.docker("rmi", "--force", IMAGE)
    patterns = listed()
    unlisted = {
        name: values for name, values in different.items() if not any(fnmatchcase(name, each) for each in patterns)
    }
    assert not unlisted, "\n".join(f"{name}: {values}" for name, values in sorted(unlisted.items()))
    assert not {each for each in patterns if not any(fnmatchcase(name, each) for name in probed)}


def test_no_new_privileges_turns_sudo_and_file_capabilities_off(home):
    with home.client.create(image=IMAGE, no_new_privileges=True) as box:
        result = box.exec("sudo -n id -u")
        assert (result.ok, "--new-privileges" in result.hint) == (False, True)
        assert "Permission denied" in box.exec("reader /etc/shadow").stderr
        assert box.exec("ping -c1 127.0.0.1").ok
        assert box.exec("/probes/i386").exit_code != 42


def test_the_policy_can_demand_no_new_privileges(home):
    (earlier := home.client.create(image=IMAGE)).stop()
    home.configure("[policy]\nno_new_privileges = true\n")
    try:
        with earlier:
            earlier.resume()
            assert not earlier.exec("sudo -n true").ok
        with home.client.create(image=IMAGE) as box:
            assert (box.latest.no_new_privileges, box.exec("sudo -n true").ok) == (True, False)
        assert refusal(home.client.create, image=IMAGE, no_new_privileges=False).subtype == "no_new_privileges"
    finally:
        home.configure("")


def test_sudo_gives_only_the_sandboxes_root_and_the_guest_keeps_nothing_more(home):
    with home.client.create(image=IMAGE) as box:
        assert "CapEff:\t00000000a80425fb" in box.exec("sudo cat /proc/self/status").stdout
        sets = re.findall(r"Cap(?:Inh|Prm|Eff|Bnd):\t(\w+)", box.files.read_text("/proc/1/status"))
        assert [int(each, 16) for each in sets] == [0, 0xA80425FB, 0xA80425FB, 0xA80425FB]
        assert all(0 not in process.uids() for process in home.launcher_of(box).children(recursive=True))
        assert "No space left" in box.exec("fallocate -l 1P /tmp/all").stderr


def test_a_fork_keeps_file_capabilities_and_high_owners(home):
    with home.client.create(image=IMAGE) as box:
        box.exec("cp /bin/cat c && chown 300000:300001 c && setcap cap_dac_override=ep c", user="root", check=True)
        with box.fork() as fork:
            assert fork.exec("./c /etc/shadow >/dev/null && stat -c %u:%g c").stdout == "300000:300001\n"


def test_a_user_above_65535_starts(home, scratch):
    (scratch / "Dockerfile").write_text(f"FROM {IMAGE}\nUSER 1000770000:1000770000\nRUN touch mine\n")
    home.client.images.build(scratch, "high:1")
    with home.client.create(image="high:1") as box:
        assert box.exec("id -u; stat -c %u mine").stdout == "1000770000\n1000770000\n"


def test_what_stays_different_gets_a_hint_and_apt_gets_no_noise(home):
    with home.client.create(image=IMAGE, allow="package-indexes") as box:
        assert "device" in box.exec("mknod n c 1 3", user="root").hint
        assert box.exec("false").hint is None
        assert box.exec("apt-get update", user="root", check=True).denials == []


def test_the_docker_backend_allows_sudo_only_when_asked(home, docker):
    home.configure(docker.table())
    try:
        for stated, expected in ((None, ""), (False, "0\n")):
            with home.client.create(image=IMAGE, no_new_privileges=stated) as box:
                assert box.exec("sudo -n id -u").stdout == expected
    finally:
        home.client.images.delete(IMAGE)
        home.configure("")
