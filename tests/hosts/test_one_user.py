"""An account with no subordinate IDs, whose sandboxes have no user but root."""

import gzip
import shlex

import pytest

from sandyard.testing.images import Member, tar_of
from support.engines import debian_root
from support.hosts import needs_root, sandyard_on

pytestmark = needs_root


def run_there(scratch, script, *before, flags=""):
    *_, done = sandyard_on("ordinary", scratch, *before, f"run {flags} -c {shlex.quote(script)}")
    assert done["error"] is None
    return done["data"]


def test_files_with_other_owners_are_unpacked_and_copied_as_roots(scratch):
    script = """set -e
        echo text > file; tar cf others.tar --owner=1234 --group=5678 file; rm file; tar xf others.tar
        cp -a /usr/bin/env /usr/bin/sh .; install -o nobody -g nogroup file installed; chown -h user sh
        stat -c '%u:%g' file env sh installed | uniq; cat installed"""
    done = run_there(scratch, script)
    assert (done["exit_code"], done["stdout"], done["stderr"]) == (0, "0:0\ntext\n", "")


def test_a_chown_to_root_is_real_and_a_switch_of_user_is_not_pretended(scratch):
    script = """import os
for attempt in (lambda: os.chown("missing", 0, -1), lambda: os.setuid(1000), lambda: os.setgid(1000)):
    try:
        attempt()
    except OSError as error:
        print(error.strerror)"""
    done = run_there(scratch, f"python3 -c {shlex.quote(script)}")
    assert done["stdout"].splitlines() == ["No such file or directory", "Invalid argument", "Invalid argument"]


SERVICE = r"""set -e
mkdir -p package/DEBIAN package/var/lib/service /srv/apt; echo data > package/var/lib/service/data
printf 'Package: service\nVersion: 1\nArchitecture: all\nMaintainer: a <a@b.test>\nDescription: a\n' > control
printf '#!/bin/sh\nset -e\nuseradd --system service\nchown -R service:adm /var/lib/service\n' > package/DEBIAN/postinst
chmod 755 package/DEBIAN package/DEBIAN/postinst; cp control package/DEBIAN; dpkg-deb -b package /srv/apt/service.deb
cd /srv/apt; (cat - "$OLDPWD/control") > Packages <<END
Filename: ./service.deb
Size: $(stat -c %s service.deb)
SHA256: $(sha256sum service.deb | cut -c 1-64)
END
rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] copy:/srv/apt ./' > /etc/apt/sources.list
apt-get update; apt-get install -y service; cat /var/lib/service/data
"""


@pytest.mark.engines
def test_apt_installs_a_package_that_has_a_user_of_its_own(scratch):
    done = run_there(scratch, SERVICE, f"image import {debian_root()} debian:test", flags="--image debian:test")
    assert (done["exit_code"], done["stdout"].splitlines()[-1]) == (0, "data"), done


def test_apts_setting_is_only_where_apt_is_and_in_no_snapshot(scratch):
    (scratch / "apt.tar").write_bytes(tar_of(Member("etc/apt/apt.conf.d/01own", b"")))
    _, _, listed, _, _, base = sandyard_on(
        "ordinary",
        scratch,
        f"image import {scratch}/apt.tar apt:1",
        "create --name box --image apt:1",
        "files list box /etc/apt/apt.conf.d",
        "image commit box saved:1",
        "delete box --yes",
        "run -- test -e /etc/apt",
    )
    assert (len(listed["data"]["items"]), base["data"]["exit_code"]) == (2, 1)
    blobs = [path.read_bytes() for path in (scratch / "user/home").rglob("blobs/*") if path.is_file()]
    layers = [gzip.decompress(blob) if blob.startswith(b"\x1f\x8b") else blob for blob in blobs]
    assert (sum(b"apt.conf.d" in each for each in layers), any(b"00sandyard" in each for each in layers)) == (2, False)
