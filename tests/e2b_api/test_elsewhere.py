"""On other backends, hosts and set-ups than the usual one."""

import e2b
import httpx2
import pytest
from e2b_code_interpreter import Sandbox

from support.dev_server import serving
from support.engines import debian_root
from support.harness import Served
from support.servers import two_servers


def at(url, key):
    return {"api_url": url, "sandbox_url": url, "api_key": key, "domain": "e2b.invalid"}


def test_a_billable_backend_needs_confirmation_and_a_class_routes(own):
    own.configure("""
        e2b = { environment_class = "paid", domain = "boxes.invalid:8443" }
        classes.paid = { region = "eu" }
        tenants.acme = { verified = true, billing_enrolled = true }
        backends.free = { driver = "local" }
        backends.paid = { driver = "local", region = "eu", price = { per_hour = "1", unit = "USD" } }
    """)
    with Served(own) as served:
        ours = served.client()
        with pytest.raises(e2b.SandboxException, match=r"428.*1 USD.*Sandyard-Confirm: yes"):
            Sandbox.create(**at(served.url, ours.api_key))
        sbx = Sandbox.create(api_headers={"Sandyard-Confirm": "yes"}, **at(served.url, ours.api_key))
        assert [info.backend for info in ours.list()] == ["paid"]
        assert sbx.get_host(80) == f"80-{sbx.sandbox_id}.boxes.invalid:8443"


@pytest.mark.engines
def test_either_server_serves_a_sandbox_and_a_restart_keeps_tokens_processes_and_contexts(scratch, postgres):
    with two_servers(scratch, postgres.new_database()) as (first, second):
        sbx = Sandbox.create(**at(first.url, first.client.api_key) | {"sandbox_url": second.url})
        serving(first.client.connect(sbx.sandbox_id))
        sbx.files.write("f", "kept")
        sbx.run_code("x = 42")
        running = sbx.commands.run("read line; echo $line", background=True, stdin=True)
        first.kill()
        with pytest.raises(Exception, match=r"(?i)error|reach|connection"):
            running.wait()
        first.start()
        again = sbx.commands.connect(running.pid)
        again.send_stdin("late\n")
        assert (again.wait().stdout, sbx.run_code("x").text) == ("late\n", "42")
        assert httpx2.get(sbx.download_url("f")).text == sbx.commands.run("sudo cat f").stdout == "kept"
        assert httpx2.get(f"{second.url}/a", headers={"Host": sbx.get_host(3000)}).json()["path"] == "/a"


@pytest.mark.engines
def test_on_docker_base_gets_the_account_too(docker, own):
    docker.docker("import", debian_root(), "localhost/e2b-base:1")
    own.configure(docker.table(base_image="localhost/e2b-base:1"))
    with Served(own) as served:
        sbx = Sandbox.create(**at(served.url, served.key().key))
        sbx.files.write("f", "x", metadata={"k": "v"})
        assert sbx.commands.run("whoami; pwd").stdout == "user\n/home/user\n"
        assert (sbx.files.get_info("f").owner, sbx.files.get_info("f").metadata) == ("user", {"k": "v"})
        assert sbx.get_metrics()[0].mem_used > 0


def test_user_has_its_home_wherever_the_server_runs(account):
    sbx = Sandbox.create()
    sbx.files.write("f", "x")
    assert sbx.commands.run("echo $HOME; sudo cat f").stdout == "/home/user\nx"
    assert sbx.run_code("open('f').read()").text == "x"
