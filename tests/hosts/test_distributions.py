"""What distributions do differently. A distribution is imitated here, by mounts like its own."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import trustme

from sandyard.backends.linux import checks
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.system import System
from support.engines import run
from support.hosts import needs_root, sandyard_on


def output_of(envelope):
    assert envelope["error"] is None
    return envelope["data"]["stdout"] + envelope["data"]["stderr"]


WRITE = "for f in bin share share/doc lib local/bin; do echo $f > /usr/$f/added; done"
READ = "cat /usr/bin/added /usr/share/added /usr/share/doc/added /usr/lib/added /usr/local/bin/added"
WRITTEN = "bin\nshare\nshare/doc\nlib\nlocal/bin\n"


@needs_root
def test_on_wsl_usr_is_writable_and_its_changes_are_kept(scratch):
    look = "cat /usr/lib/*/libcuda.so; ls -A /usr/src 2>/dev/null"
    _, seen, _, _, resumed, _, forked, *_ = sandyard_on(
        "wsl",
        scratch,
        "create --name box",
        f"exec box -c '{WRITE}; test -s /etc/os-release -a -d /sys/kernel || echo missing; {look}'",
        *("stop box", "resume box", f"exec box -c '{READ}'"),
        *("fork box --name twin", f"exec twin -c '{READ}'", "delete box --yes", "delete twin --yes"),
    )
    assert [output_of(each) for each in (seen, resumed, forked)] == ["a driver\n", WRITTEN, WRITTEN]


@needs_root
def test_a_sandbox_does_not_resume_without_its_changes_after_the_hosts_mounts_changed(scratch):
    list(sandyard_on("ordinary", scratch, "create --name box", f"exec box -c '{WRITE}'", "stop box"))
    [refused] = sandyard_on("wsl", scratch, "resume box")
    assert "the mounts around its host's /usr have changed" in refused["error"]["message"]
    _, read, _ = sandyard_on("ordinary", scratch, "resume box", f"exec box -c '{READ}'", "delete box --yes")
    assert output_of(read) == WRITTEN


@needs_root
def test_on_fedora_44_the_hosts_authorities_are_trusted(scratch):
    """It has no bundle in /etc/pki/tls, only a link for each authority, named by its hash."""
    authority, pki = trustme.CA(), scratch / "etc/pki"
    for folder in (pki / "tls/certs", hashed := pki / "ca-trust/extracted/pem/directory-hash", scratch / "etc/ssl"):
        folder.mkdir(parents=True)
    authority.cert_pem.write_to_path(hashed / "Test.pem")
    name = run("openssl", "x509", "-noout", "-hash", "-in", hashed / "Test.pem").strip()
    (pki / f"tls/certs/{name}.0").symlink_to("/etc/pki/ca-trust/extracted/pem/directory-hash/Test.pem")
    (pki / "tls/certs/key.pem").touch(0o600)
    (scratch / "etc/ssl/certs").symlink_to("../pki/tls/certs")
    certificate = authority.issue_cert("site.test").cert_chain_pems[0].bytes().decode()
    script = f"echo '{certificate}' | /usr/bin/openssl verify; ls /etc/pki/tls/certs"
    [verified] = sandyard_on("other-etc", scratch, f"run -c {shlex.quote(script)}")
    assert output_of(verified) == f"stdin: OK\n{name}.0\n"


@needs_root
def test_an_account_with_no_name_and_no_home_folder_makes_and_forks_sandboxes(scratch):
    commands = "create --name box", "exec box -c 'id -un > who'", "fork box --name twin", "exec twin -- cat who"
    *_, read, _, _ = sandyard_on("nameless", scratch, *commands, "delete box --yes", "delete twin --yes")
    assert output_of(read) == "root\n"


class RestrictedUbuntu(System):
    def ids(self):
        return 1000, 1000

    def read(self, path):
        return "1"


@pytest.mark.parametrize("other", ["/home/ann/other/launcher", '/home/ann/my [old] \\ "env\'s"/launcher'])
def test_the_apparmor_remedy_of_one_installation_leaves_anothers_in_place(scratch, other):
    for launcher in ("/home/ann/.venv/launcher", other):
        remedy = checks.trial_failed(LaunchError(1, "clone"), RestrictedUbuntu(), Path(launcher)).remedy
        as_a_test = remedy.replace("sudo apparmor_parser -r", "test -s").replace("sudo ", "")
        subprocess.run(as_a_test.replace("/etc/apparmor.d", str(scratch)), shell=True, check=True, capture_output=True)
    names = {path.read_text().split()[3] for path in scratch.iterdir()}
    assert (len(names), names) == (2, set(os.listdir(scratch)))
