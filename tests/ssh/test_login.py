"""Host keys, the user's keys and config, and getting the programs there."""

import asyncio
import os
import subprocess

import pytest

from sandyard.testing.target import eventually
from support.engines import BUSYBOX, run
from support.harness import refusal
from support.sshd import make_key

pytestmark = pytest.mark.engines


async def problem(driver):
    return (await driver.capabilities(refresh=True)).problem


def fingerprint(machine):
    return run("ssh-keygen", "-lf", machine.folder / "host.pub").split()[1]


def test_an_unknown_host_key_is_refused_until_the_remedy_is_run(own, machine, user_home):
    own.configure(machine.table(host_key=None))
    (user_home / ".ssh").rmdir()
    logins = machine.logins()
    error = refusal(own.client.create)
    assert (error.code, error.effect) == ("UNAVAILABLE", "none")
    assert "is not known" in error.message and fingerprint(machine) in error.message
    assert f'host_key = "{machine.host_key}"' in error.message
    assert (machine.logins(), os.listdir(user_home)) == (logins, [])
    run("sh", "-c", error.hint.command)
    eventually(lambda: not own.client.backends()[0].capabilities.problem)
    with own.client.create() as box:
        assert box.exec("echo hi").stdout == "hi\n"


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
async def test_a_changed_host_key_is_refused_and_stays_on_file(driver_for, machine, scratch, user_home, kind):
    line = f"[127.0.0.1]:{machine.port} {(old := make_key(scratch / 'old', kind))}\n"
    (file := user_home / ".ssh/known_hosts").write_text(line)
    logins = machine.logins()
    pinned, filed = await problem(driver_for(host_key=old)), await problem(driver := driver_for(host_key=None))
    assert (pinned.name, filed.name, machine.logins(), file.read_text()) == ("host key", "host key", logins, line)
    assert "the config's host_key" in pinned.detail and str(file) in filed.detail
    assert "someone is in between" in filed.detail and fingerprint(machine) in filed.detail
    run("sh", "-c", filed.remedy)
    assert await problem(driver) is None


async def test_a_pinned_key_stands_alone_and_a_revoked_one_is_refused(driver_for, machine, scratch, user_home):
    other, name = make_key(scratch / "other"), f"[127.0.0.1]:{machine.port}"
    (file := user_home / ".ssh/known_hosts").write_text(f"{name} {machine.host_key}\n")
    run("ssh-keygen", "-H", "-f", file)
    assert await driver_for(host_key=None).host()
    assert await driver_for(host_key=f"{other}\n{machine.host_key}").host()
    assert (await problem(driver_for(host_key=other))).name == "host key"
    file.write_text(f"broken\n{file.read_text()}@revoked {name} {machine.host_key}\n")
    assert "revoked" in (await problem(driver_for(host_key=None))).detail


@pytest.mark.parametrize("file", ["none", "/dev/null"])
async def test_no_ssh_config_turns_verification_off_even_for_a_jump_host(driver_for, machine, wire, user_home, file):
    (user_home / ".ssh/config").write_text(
        f"StrictHostKeyChecking no\nUserKnownHostsFile {file}\nHostName 127.0.0.1\n"
        f"Host behind\nProxyJump root@gate:{wire.port}\n"
    )
    logins = machine.logins()
    assert (await problem(driver_for(ssh_config=None, host_key=None))).name == "host key"
    found = await problem(driver := driver_for(ssh_config=None, host="behind"))
    assert (found.name, f":{wire.port} is not known" in found.detail, machine.logins()) == ("host key", True, logins)
    run("sh", "-c", found.remedy)
    assert (await problem(driver), machine.logins()) == (None, logins + 2)


async def test_a_host_of_the_ssh_config_and_the_usual_key_work(driver_for, machine, user_home):
    unset = dict.fromkeys(["port", "user", "host_key", "identity_file", "agent", "ssh_config"])
    settings = (
        f"Host vps\nHostName 127.0.0.1\nPort {machine.port}\nUser plain\nHostKeyAlias mine\n"
        "UserKnownHostsFile ~/hosts\nRequestTTY force\nRemoteCommand false\nForwardAgent yes\n"
    )
    (user_home / "hosts").write_text(f"mine {machine.host_key}\n")
    for name, more in ((".ssh/id_ed25519", ""), ("key", "IdentityFile ~/missing\nIdentityFile ~/key\n")):
        (user_home / ".ssh/config").write_text(settings + more)
        (user_home / name).write_bytes(machine.client_key.read_bytes())
        checks = (await driver_for(host="vps", **unset).capabilities()).checks
        assert checks[0].detail.startswith("logged in as plain"), checks
        (user_home / name).unlink()


async def test_a_proxy_command_is_used(driver_for, wire, user_home):
    (user_home / ".ssh/config").write_text(f"ProxyCommand {BUSYBOX} nc 127.0.0.1 {wire.port}\n")
    assert (await problem(driver_for(ssh_config=None)), len(wire.connections)) == (None, 1)


async def test_a_key_with_a_passphrase_comes_from_the_agent(driver_for, machine, scratch, monkeypatch):
    (key := scratch / "locked").write_bytes(machine.client_key.read_bytes())
    key.chmod(0o600)
    run("ssh-keygen", "-q", "-p", "-a", "1", "-N", "secret", "-f", key)
    (scratch / "locked.pub").write_text((machine.folder / "client.pub").read_text())
    found = await problem(driver_for(identity_file=str(key)))
    assert (found.name, "it has a passphrase" in found.detail) == ("login", True)
    with subprocess.Popen(["ssh-agent", "-D", "-a", scratch / "agent"], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually((scratch / "agent").exists)
            monkeypatch.setenv("SSH_AUTH_SOCK", str(scratch / "agent"))
            run("ssh-add", machine.client_key)
            assert await driver_for(identity_file=None, agent=None).host()
            assert await driver_for(identity_file=str(key), agent=None).host()
            assert (await problem(driver_for(identity_file=None))).name == "login"
        finally:
            agent.terminate()


async def test_a_login_that_fails_is_not_tried_for_every_request(driver_for, wire, scratch):
    make_key(scratch / "stranger")
    driver = driver_for(identity_file=str(scratch / "stranger"), port=wire.port)
    answers = await asyncio.gather(*(driver.capabilities() for _ in range(20)))
    answers.append(await driver.capabilities())
    assert all(f"accepted no key; tried: {scratch}/stranger" in answer.problem.detail for answer in answers)
    assert len(wire.connections) == 1


async def test_a_hang_up_after_too_many_keys_is_a_refused_login(driver_for, user_home):
    for number in range(7):
        make_key(user_home / str(number))
    (user_home / ".ssh/config").write_text("".join(f"IdentityFile ~/{number}\n" for number in range(7)))
    found = await problem(driver_for(identity_file=None, ssh_config=None))
    assert (found.name, "set identity_file" in found.detail) == ("login", True), found


async def test_programs_are_sent_once_and_mended_into_any_folder(driver_for, machine, wire):
    folder = "it's a $(folder) * 资料/" + "x" * 120
    programs = machine.root / "home/root" / folder / "programs"

    def cut_midway(connection, data, outward):
        if wire.sent > 300_000:
            eventually(lambda: any(path.stat().st_size for path in programs.glob("partial-*")))
            connection.cut()

    wire.meddle = cut_midway
    assert (await problem(driver_for(folder=folder, port=wire.port))).name == "connection"
    eventually(lambda: not os.listdir(programs))
    wire.meddle = lambda *_: None
    assert await problem(driver_for(folder=folder)) is None
    guest, launcher = sorted(programs.iterdir())
    whole, inode = guest.read_bytes(), launcher.stat().st_ino
    guest.write_bytes(whole[:-1] + b"?")
    assert await problem(driver_for(folder=f"~/{folder}")) is None
    assert (guest.read_bytes(), launcher.stat().st_ino, len(os.listdir(programs))) == (whole, inode, 2)
    assert await driver_for(folder=folder).host() != await driver_for().host()


async def test_a_machine_that_cannot_be_used_says_why(driver_for, machine):
    (machine.root / "tmp").chmod(0o1777)
    for keys, words in (
        ({"folder": "/tmp"}, "must be the account's own"),
        ({"folder": "/etc/mine", "user": "plain"}, "Permission denied"),
        ({"folder": "/lib/sandyard"}, "among its programs"),
    ):
        found = await problem(driver_for(**keys))
        assert (found.name, words in found.detail) == ("folder", True), found
    try:
        for command, words in (
            ("echo Only backups", "cannot run commands with sh (Only backups)"),
            ('linux32 sh -c \\"$SSH_ORIGINAL_COMMAND\\"', "need Linux on x86_64 or aarch64"),
        ):
            machine.write("etc/ssh/authorized", f'command="{command}" {machine.authorized}')
            assert words in (await problem(driver_for())).detail
    finally:
        machine.write("etc/ssh/authorized", machine.authorized)
