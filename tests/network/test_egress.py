"""Real clients in real sandboxes. Each denial stands beside the same call getting through."""

import io
import json
import os
import subprocess
import tarfile
import zipfile

import psutil
import pytest

from sandyard.tasks import check_task, run_task
from sandyard.testing.target import eventually
from support.engines import run
from support.harness import refusal
from support.registry import listens
from support.tasks import statuses, task
from support.world import PRIVATE, PUBLIC

# Debian's smallest Python has no HTTP client.
GET = (
    "import socket, sys; host, _, port = sys.argv[1].split('/')[2].partition(':'); "
    "link = socket.create_connection((host, int(port or 80)), 20); link.send(b'GET / HTTP/1.0\\r\\n\\r\\n'); "
    "print(link.makefile().read().splitlines()[-1])"
)


def get(box, url):
    return box.exec(["python3", "-c", GET, url])


def outcomes(box, *urls):
    results = [get(box, f"http://{url}/") for url in urls]
    return [each.stdout.strip() or " ".join(denial.reason for denial in each.denials) for each in results]


def holding(box, host="a.site.test"):
    """A connection that has echoed, and says how it ends."""
    script = f"""if True:
        import socket
        link = socket.create_connection(("{host}", 7))
        link.send(b"x"), link.recv(1), print("open", flush=True)
        try: print("ended", link.recv(1))
        except ConnectionResetError: print("reset")
    """
    process = box.spawn(["python3", "-c", script])
    assert next(process.stream()).data == b"open\n"
    return process


def is_running(script):
    return any(script in (each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))


def test_each_mode_and_what_only_the_operator_can_allow(table, own, world):
    world.names |= {"inner.site.test": [PRIVATE], "self.site.test": ["127.0.0.1"], "mixed.site.test": [PRIVATE, PUBLIC]}
    own.configure(
        table + '[network]\nhosts = { "Files.Internal" = "127.0.0.1" }\ngroups = { docs = ["b.site.test"] }\n'
        '[policy]\nprivate_networks = ["10.1.0.0/16"]'
    )
    box = own.client.create()
    assert outcomes(box, "a.site.test", "files.internal") == ["network_off"] * 2
    box.network.set(allow=["https://a.site.test", "a.site.test:80", "docs", "files.internal", "11.0.0.0/24"])
    assert outcomes(box, "a.site.test", "b.site.test", "files.internal", "11.0.0.1") == ["hello"] * 4
    assert outcomes(box, "a.site.test:3128", "unseen.site.test", PUBLIC) == ["not_allowed"] * 3
    assert {*world.looked_up} == {"a.site.test", "b.site.test"}

    for setting in ({"allow": ["*.site.test", "0.0.0.0/0"]}, {"mode": "open"}):
        box.network.set(**setting)
        assert outcomes(box, "inner.site.test", "self.site.test", PRIVATE) == ["private_address"] * 3
        assert outcomes(box, "mixed.site.test", "10.1.2.3", PUBLIC) == ["hello"] * 3
    assert {each["address"] for each in world.requests} == {PUBLIC, "127.0.0.1", "11.0.0.1", "10.1.2.3"}
    assert "Name or service not known" in get(box, "http://missing.test").stderr

    box.stop()
    box.resume()
    assert outcomes(box, "a.site.test") == ["hello"]


def test_a_change_cuts_open_connections_and_nothing_gets_out_with_the_gateway_down(table, own, world):
    own.configure(table)
    box = own.client.create(allow=["a.site.test", "b.site.test"])
    first, second = holding(box), holding(box, "b.site.test")
    box.network.set(allow="b.site.test")
    assert (first.wait().stdout, second.info().status) == ("open\nreset\n", "running")

    script = f"""if True:
        import socket, time
        address = socket.gethostbyname("b.site.test")
        link = socket.create_connection((address, 7))
        link.send(b"x"), link.recv(1), print("open", flush=True)
        try: link.recv(1)
        except ConnectionResetError: time.sleep(0.2)
        for host in (address, "b.site.test", "{PUBLIC}"):
            try: socket.create_connection((host, 80))
            except OSError as error: print(type(error).__name__)
        print(address)
    """
    process = box.spawn(["python3", "-c", script])
    next(process.stream())
    own.kill_server()
    eventually(lambda: not is_running(script))
    *failures, address = process.wait().stdout.split()[1:]
    assert (failures, second.wait().stdout) == (
        ["ConnectionRefusedError", "gaierror", "ConnectionRefusedError"],
        "open\nreset\n",
    )
    assert outcomes(box, address) == ["hello"]  # what it had looked up holds for the next server
    box.network.set("none")
    assert "Connection refused" in get(box, f"http://{address}").stderr


def test_bytes_arrive_whole_both_ways_and_a_half_close_is_passed_on(table, own, world):
    own.configure(table)
    script = """if True:
        import os, socket, threading
        data, link = os.urandom(20_000_000), socket.create_connection(("a.site.test", 7))
        threading.Thread(target=lambda: (link.sendall(data), link.shutdown(socket.SHUT_WR))).start()
        print(link.makefile("rb").read() == data + b"end")
    """
    assert own.client.create(allow="a.site.test").exec(["python3", "-c", script]).stdout == "True\n"


def test_a_sandboxs_connections_are_capped_and_starve_no_other(own, world):
    own.configure("[network]\nmax_connections = 20")
    greedy, other = (own.client.create(network="open") for _ in range(2))
    script = """if True:
        import socket, sys
        links, good = [socket.create_connection(("a.site.test", 7)) for _ in range(20)], 0
        for link in links + [None] * 300:
            try:
                link = link or socket.create_connection(("a.site.test", 7))
                good += bool(link.send(b"x") and link.recv(1))
            except OSError: pass
        print(good, flush=True), sys.stdin.read()
    """
    process = greedy.spawn(["python3", "-c", script])
    assert next(process.stream()).data == b"20\n"
    assert (outcomes(other, "a.site.test"), outcomes(greedy, "a.site.test")) == (["hello"], ["too_many_connections"])
    process.kill()
    eventually(lambda: outcomes(greedy, "a.site.test") == ["hello"])


def test_a_denial_is_a_notice_with_a_flag_that_works_and_one_event(own, world):
    command = "--", "python3", "-c", GET, "http://a.site.test/"
    denied = own.json("run", "--task", "t", *command)[1]
    [flag] = [denial["flag"] for denial in denied["data"]["denials"]]
    assert (flag, flag in denied["notice"]["network"], flag in own.cli("run", *command).stderr) == (
        "--allow a.site.test",
        True,
        True,
    )
    assert [event.type for event in own.client.events(task_id="t") if flag in event.message] == ["denial"]
    assert ([*world.looked_up], own.cli("run", *flag.split(), *command).stdout) == ([], "hello\n")
    assert "did you mean 'package-indexes'" in own.cli("create", "--allow", "package-index").stderr

    box = own.client.create()
    box.exec(["python3", "-c", "import os\nfor n in range(150): os.system(f'getent hosts n{n}.test')"])
    eventually(lambda: sum(event.type == "denial" for event in box.events()) == 100)
    assert box.exec("true").denials == []


@pytest.mark.parametrize("resolves", [False, True])
def test_it_goes_out_through_a_proxy(own, world, resolves):
    world.names["inner.site.test"] = [PRIVATE]
    own.configure(f'[network]\nproxy = "http://me:p%40ss@127.0.0.1:3128"\nproxy_resolves = {json.dumps(resolves)}')
    box = own.client.create(network="open")
    assert outcomes(box, "a.site.test", "inner.site.test", "only-there.test") == [
        "hello",
        "private_address",
        "hello" * resolves,
    ]
    asked = world.requests[0]
    assert (asked["path"], asked["Proxy-Authorization"]) == (
        f"{'a.site.test' if resolves else PUBLIC}:80",
        "Basic bWU6cEBzcw==",
    )


def test_doctor_names_the_layer_that_failed(own, world):
    box = own.client.create(allow=["a.site.test", "gone.test", "b.site.test:80"], env={"SSL_CERT_FILE": "/ca.pem"})
    box.files.upload(world.folder / "ca.pem", "/ca.pem")
    world.names["gone.test"], world.names["misnamed.test"] = [], [PUBLIC]

    def doctor(target):
        data = own.json("doctor", "--sandbox", box.id, "--target", target)[1]["data"]
        return data["failed_layer"], data["checks"][-1]

    layer, check = doctor("https://misnamed.test")
    assert (layer, "--allow misnamed.test" in check["detail"]) == ("dns", True)
    own.cli(*check["remedy"].split()[1:])
    for target, failing, words in [
        ("https://misnamed.test", "tls", "not trusted"),
        ("gone.test", "dns", "not known"),
        ("https://b.site.test", "tcp", "--allow b.site.test:443"),
        ("a.site.test:9", "tcp", "refused"),
        ("https://a.site.test/missing", "http", "404"),
        ("https://a.site.test", "http", "200"),
    ]:
        found = box.network.probe(target)
        assert (found.checks[-1].name, words in found.checks[-1].detail, found.ready) == (
            failing,
            True,
            words == "200",
        ), found


def test_the_policy_holds_for_a_live_change(own, world):
    own.configure('[policy]\negress = ["*.site.test"]\nunless_approved = { egress = ["a.site.test"] }')
    box = own.client.create(allow="a.site.test")
    for setting in ({"mode": "open"}, {"allow": "other.test"}, {"allow": "package-indexes"}):
        assert refusal(box.network.set, **setting).details["rule"] == "policy.egress"
    approval = refusal(box.network.set, allow="b.site.test", request_id="b").details["approval_id"]
    assert outcomes(box, "b.site.test") == ["not_allowed"]
    own.client.approvals.approve(approval)
    box.network.set(allow="b.site.test", request_id="b")
    assert outcomes(box, "b.site.test") == ["hello"]
    box.network.set("none")
    assert (box.network.set(allow="b.site.test", request_id="b").replayed, outcomes(box, "b.site.test")) == (
        True,
        ["network_off"],
    )


def test_a_stage_has_its_own_network_and_the_others_and_the_checks_do_not(own, world, scratch):
    fetch = f'python3 -c "{GET}" http://a.site.test'
    stages = {"run": f"{fetch} > out", "allow": "a.site.test"}, f"! {fetch}", {"run": fetch, "network": "open"}
    spec = task(*stages, artifacts=[{"path": "out", "check": f"grep hello out && ! {fetch}"}])
    report = run_task(spec, scratch / "out", client=own.client)
    assert (report.outcome, statuses(report)) == ("succeeded", ["succeeded"] * 3), report.summary
    assert [step.effects for step in report.stages if step.kind == "stage"] == ["external", "none", "external"]
    assert "during 's1', a.site.test was denied, since the sandbox's network is none" in report.limits
    own.configure('[policy]\nnetworks = ["none", "restricted"]')
    assert "stage 's2'" in refusal(check_task, spec, client=own.client).message


def publish(folder):
    (folder / "simple/tiny").mkdir(parents=True)
    with zipfile.ZipFile(folder / "simple/tiny/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('from pip')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    package = {"name": "tiny", "version": "1.0.0"}
    with tarfile.open(folder / "tiny.tgz", "w:gz") as archive:
        for name, text in (("package.json", json.dumps(package)), ("index.js", "console.log('from npm')")):
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    version = package | {"dist": {"tarball": "https://mirror.corp.test/tiny.tgz"}}
    (folder / "tiny").write_text(
        json.dumps({"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}})
    )


@pytest.mark.engines
def test_pip_and_npm_reach_this_hosts_own_mirror_with_verification_on(own, world, scratch, monkeypatch):
    publish(world.folder)
    world.names["mirror.corp.test"] = [PRIVATE]
    (scratch / "pip.conf").write_text(
        "[install]\nindex-url = https://me:hush@mirror.corp.test/simple\nextra-index-url ="
    )
    (scratch / "sources.list").write_text("deb http://apt.site.test/debian stable main\n")
    (scratch / "apt.conf").write_text(f'Dir::Etc "{scratch}";')
    settings = {"PIP_CONFIG_FILE": "pip.conf", "APT_CONFIG": "apt.conf"}
    for name, value in {
        **{n: str(scratch / file) for n, file in settings.items()},
        "npm_config_registry": "https://mirror.corp.test/",
    }.items():
        monkeypatch.setenv(name, value)
    box = own.client.create()
    box.files.upload(world.folder / "ca.pem", "/ca.pem")
    pip = "pip install -q --retries 0 --disable-pip-version-check tiny && python3 -m tiny"
    npm = "npm install --silent --no-audit --no-update-notifier --fetch-retries 0 tiny && node -e 'require(`tiny`)'"
    trusting = {"PIP_CERT": "/ca.pem", "NODE_EXTRA_CA_CERTS": "/ca.pem"}
    box.network.set(allow="package-indexes")
    assert [box.exec(command).ok for command in (pip, npm)] == [False, False]  # so they do verify
    assert [box.exec(command, env=trusting).stdout for command in (pip, npm)] == ["from pip\n", "from npm\n"]
    assert outcomes(box, "apt.site.test", "mirror.corp.test", "a.site.test") == ["hello", "not_allowed", "not_allowed"]
    assert "hush" not in box.exec("env").stdout


@pytest.mark.engines
def test_clients_that_ignore_proxy_variables(own, world, scratch):
    for key in ("client", "host"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", scratch / key)
    run("git", "init", "-q", scratch / "repo")
    run(
        "git",
        "-C",
        scratch / "repo",
        "-c",
        "user.name=a",
        "-c",
        "user.email=a@b",
        "commit",
        "-qm",
        "over ssh",
        "--allow-empty",
    )
    (scratch / "sshd_config").write_text(
        f"HostKey {scratch}/host\nAuthorizedKeysFile {scratch}/client.pub\nStrictModes no\nPidFile none\nUsePAM yes\n"
    )
    os.makedirs("/run/sshd", exist_ok=True)
    own.client.secrets.set("SSH_KEY", from_file=scratch / "client")
    box = own.client.create(secrets="SSH_KEY", env={"NODE_EXTRA_CA_CERTS": "/ca.pem"})
    box.files.upload(world.folder / "ca.pem", "/ca.pem")
    ssh = "ssh -i /run/secrets/SSH_KEY -o StrictHostKeyChecking=accept-new"
    origin = f"root@git.site.test:{scratch}/repo"
    commands = {
        f"GIT_SSH_COMMAND='{ssh}' git clone -q {origin} && git -C repo log --format=%s": "over ssh\n",
        "node -e 'fetch(`https://a.site.test`).then(r => r.text()).then(t => process.stdout.write(t))'": "hello\n",
        "curl -sS --cacert /ca.pem https://a.site.test": "hello\n",
    }
    with subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", scratch / "sshd_config"]) as sshd:
        try:
            eventually(lambda: listens(22))
            assert [(result.ok, len(result.denials)) for result in map(box.exec, commands)] == [(False, 1)] * 3
            box.network.set(allow=["git@git.site.test:repo", "https://a.site.test"])
            assert {command: box.exec(command).stdout for command in commands} == commands
        finally:
            sshd.terminate()
    assert "proxy" not in box.exec("env").stdout.lower()


def test_a_connection_to_an_address_that_is_no_longer_named_is_cut(own):
    own.configure('[policy]\nprivate_networks = ["10.9.0.0/16"]')
    box = own.client.create(network="open")
    private, public = holding(box, PRIVATE), holding(box)
    own.configure("")
    box.network.set("open")
    assert (private.wait().stdout, public.info().status) == ("open\nreset\n", "running")


def test_denied_addresses_are_not_reached_by_any_name_and_are_cut(own, world):
    world.names["other.test"] = ["11.22.34.1"]
    with own.client.create(network="open", deny="11.22.33.0/24") as box:
        assert outcomes(box, "a.site.test", PUBLIC, "other.test") == ["denied_address", "denied_address", "hello"]
        held = holding(box, "other.test")
        assert box.network.set("open", deny=["11.22.34.1"]).deny == ["11.22.34.1"]
        assert (held.wait().stdout, outcomes(box, "a.site.test")) == ("open\nreset\n", ["hello"])
