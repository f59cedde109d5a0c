"""The official client against `sandyard mcp`."""

import base64
import json
import re
import shutil
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest

from sandyard.model.errors import ErrorCode
from sandyard.testing.target import eventually
from support.harness import REPO, SANDYARD
from support.mcp import listening
from support.stacks import IDLE, compose_file, web

PNG = b"\x89PNG\r\n\x1a\n" + bytes(100)
TASK = {
    "name": "t",
    "deliverable": "a copy",
    "inputs": ["in.txt"],
    "stages": [{"name": "copy", "run": "cp in.txt out.txt"}],
    "artifacts": [{"path": "out.txt", "check": "grep hello out.txt"}],
}


class Tools:
    """Each call is about the sandbox that was made last."""

    def __init__(self, client):
        self.client, self.about, self.images = client, {}, []

    async def call(self, tool, **arguments):
        is_general = tool in ("create_sandbox", "list_sandboxes", "run_task", "create_stack", "delete_stack")
        about = {} if is_general else self.about
        result = await self.client.call_tool(tool, about | arguments)
        self.images = [base64.b64decode(each.data) for each in result.content if each.type == "image"]
        assert len(result.content[0].text) < 25_000
        return result

    async def __call__(self, tool, **arguments):
        result = await self.call(tool, **arguments)
        assert not result.is_error, result.content
        if tool == "create_sandbox":
            self.about = {"sandbox": result.structured_content["sandbox_id"]}
        assert result.structured_content == (None if self.images else json.loads(result.content[0].text))
        return json.loads(result.content[0].text)

    async def refusal(self, tool, **arguments):
        result = await self.call(tool, **arguments)
        assert result.is_error, (arguments, result.content)
        assert result.structured_content["error"]["code"] in [*ErrorCode]
        return result.content[0].text

    async def cancel(self, tool, once, **arguments):
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: self.call(tool, **arguments))
            await anyio.to_thread.run_sync(eventually, once)
            group.cancel_scope.cancel()


@asynccontextmanager
async def tools_of(installation, *flags):
    from mcp import Client, StdioServerParameters

    argv = [*SANDYARD, "mcp", *map(str, flags)]
    async with Client(StdioServerParameters(command=argv[0], args=argv[1:], env=dict(installation.env))) as client:
        yield Tools(client)


async def commands(tool):
    done = await tool("run_command", command="cat; echo no >&2; exit 3", stdin="[1]")
    assert (done["status"], done["exit_code"], done["stdout"], done["stderr"], done["more"]) == (
        "exited",
        3,
        "[1]",
        "no\n",
        None,
    )
    whole = "".join(f"é{number}\n" for number in range(1, 9001))
    long = await tool("run_command", command="seq -f é%g 9000")
    assert (long["stdout"][:9], long["stdout"][-6:], "read_output" in long["more"]) == (whole[:9], whole[-6:], True)
    page, text = {"cursor": 0, "more": True}, ""
    while page["more"]:
        page = await tool("read_output", process_id=long["process_id"], cursor=page["cursor"])
        text += page["stdout"]
    assert text == whole
    edge = await tool("run_command", command="printf %16383s >&2; sleep 0.1; printf €")
    page = await tool("read_output", process_id=edge["process_id"])
    assert (await tool("read_output", process_id=edge["process_id"], cursor=page["cursor"]))["stdout"] == "€"
    for bad in ({"env": {"A": "1"}}, {"stdin": "x" * 70_000}):
        assert re.search(f"INVALID_ARGUMENT.*{min(bad)}", await tool.refusal("run_command", command="true", **bad))

    server = await tool("run_command", command="python3 -m http.server 8000; true", wait=0)
    assert (server["status"], server["exit_code"], "still running" in server["more"]) == ("running", None, True)
    url = (await tool("expose_port", port=8000))["url"]
    eventually(lambda: httpx2.get(url).status_code == 200)
    await tool("run_command", command=f"kill -- -{server['pid']}")
    eventually(lambda: httpx2.get(url).status_code != 200)
    assert (await tool("read_output", process_id=server["process_id"]))["status"] == "signalled"
    for _ in range(2):
        assert (await tool("run_command", command="echo >> n; wc -l < n", request_id=long["process_id"]))[
            "stdout"
        ] == "1\n"


async def code(tool):
    await tool("run_code", code=f"class A:\n def _repr_png_(self): return {PNG!r}\nx = 41")
    assert ((await tool("run_code", code="display(A()); x + 1"))["values"][-1], tool.images) == ("42", [PNG])
    assert "ZeroDivisionError" in (await tool("run_code", code="1 / 0"))["error"]
    long = await tool("run_code", code="print('a' * 20_000 + 'middle' + 'z' * 20_000)")
    rest = await tool("read_file", path=re.search(r"/tmp/\S+txt", long["more"])[0], offset=20_000)
    assert ("middle" in long["stdout"], rest["text"][:6]) == (False, "middle")


async def files(tool, box):
    await tool("write_file", path="d/long.txt", text=(whole := "a" + "🙂" * 10_000))
    page, text = {"next_offset": 0}, ""
    while page["next_offset"] is not None:
        page = await tool("read_file", path="d/long.txt", offset=page["next_offset"])
        text += page["text"]
    assert text == whole
    for name, data in (("d/p", PNG), ("d/\udcff", b""), ("blob", b"\0\1")):
        box.files.write(name, data)
    assert ((await tool("read_file", path="d/p"))["kind"], tool.images) == ("image/png", [PNG])
    assert (await tool("read_file", path="blob"))["kind"] == "binary"
    assert (await tool("read_file", path="d"))["text"].splitlines()[1:] == ["p (108 bytes)", "? (0 bytes)"]
    assert "file_not_found" in await tool.refusal("read_file", path="missing")
    box.exec("truncate -s 9M blob")
    assert "8 MiB; change it" in await tool.refusal("edit_file", path="blob", old="a", new="b")
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        box.files.write("f", "é\r\none\r\ntwo\r\none\r\n".encode(encoding))
        assert "2 times" in await tool.refusal("edit_file", path="f", old="one", new="1")
        await tool("edit_file", path="f", old="one\ntwo", new="1\n2")
        assert box.files.read("f") == "é\r\n1\r\n2\r\none\r\n".encode(encoding)
        assert (await tool("read_file", path="f"))["text"][1:] == "\r\n1\r\n2\r\none\r\n"


async def tasks(tool, client):
    async with anyio.create_task_group() as group:
        endless = TASK | {"name": "endless", "inputs": [], "stages": [{"name": "s", "run": "sleep 600"}]}
        group.start_soon(lambda: tool.call("run_task", task=endless))
        await anyio.to_thread.run_sync(eventually, lambda: client.list(task_id="endless", state="running"))
        assert len((await tool("list_sandboxes"))["sandboxes"]) == 1
        group.cancel_scope.cancel()
    await anyio.to_thread.run_sync(eventually, lambda: not client.list(task_id="endless"))
    done = await tool("run_task", task=TASK, files={"in.txt": "hello"})
    assert (done["outcome"], done["cleanup"], done["artifacts"][0]["text"]) == ("succeeded", "confirmed", "hello")
    broken = TASK | {"stages": [{"name": "s", "run": "echo the reason; false"}]}
    failed = await tool("run_task", task=broken, files={"in.txt": ""})
    assert (failed["outcome"], failed["stages"], "the reason" in failed["log"]) == ("failed", {"s": "failed"}, True)


async def test_an_agents_work_over_stdio_is_bounded_and_is_deleted_at_the_end(shared):
    async with tools_of(shared) as tool:
        listed = (await tool.client.list_tools()).tools
        assert all(each.description for each in listed)
        assert {each.name for each in listed if not each.output_schema} == {"read_file", "run_code", "run_task"}
        assert {each.name for each in listed}.isdisjoint({"upload", "download", "create_stack"})
        box = shared.client.connect((await tool("create_sandbox", task_id="review"))["sandbox_id"])
        assert box.latest.task_id == "review"
        await commands(tool)
        await code(tool)
        await files(tool, box)
        await tasks(tool, shared.client)
        await tool("create_sandbox")
        assert (await tool("delete_sandbox"))["cleanup"] == "confirmed"
        assert [each["sandbox_id"] for each in (await tool("list_sandboxes"))["sandboxes"]] == [box.id]
    eventually(lambda: box.info().cleanup == "confirmed")


async def test_no_tool_goes_beyond_what_the_operator_allowed(own, scratch):
    own.configure('backends.local.driver = "local"\nbackends.host.driver = "host"')
    shutil.copytree(REPO / "examples/sales", read := scratch / "read")
    (write := scratch / "write").mkdir()
    (scratch / "secret").write_text("private")
    (read / "link").symlink_to(scratch)
    foreign, lent = own.client.create(), own.client.create()
    own.client.templates.create("wide", snapshot=lent.snapshot().id, network="open")
    flags = "--read", read, "--write", write, "--allow", "*.a.invalid", "--sandbox", lent.id, "--max-sandboxes", 2
    async with tools_of(own, *flags) as tool:
        assert (await tool("create_sandbox", template="wide"))["network"] == "none"
        assert (await tool("create_sandbox", network=True))["allow"] == ["*.a.invalid"]
        assert "--max-sandboxes" in await tool.refusal("create_sandbox")
        assert "--image" in await tool.refusal("create_sandbox", image="127.0.0.1:1/leak")
        assert "INVALID_ARGUMENT" in await tool.refusal("create_sandbox", image="Python")
        assert "isolation" in await tool.refusal("create_sandbox", isolation="none")
        assert "--sandbox" in await tool.refusal("run_command", sandbox=foreign.id, command="true")
        assert (await tool("run_command", sandbox=lent.id, command="true"))["exit_code"] == 0
        assert "not_granted" in await tool.refusal("delete_sandbox", sandbox=lent.id)

        await tool("upload", host_path=".", path="in")
        [left_out] = (await tool("download", path="in", host_path="copy"))["left_out"]
        assert (left_out.startswith("link: a link to /"), (write / "copy/link").is_symlink()) == (True, False)
        (write / "copy/link").symlink_to(scratch)
        assert (write / "copy/sales.csv").read_bytes() == (read / "sales.csv").read_bytes()
        for path in ("../secret", "link/secret", str(write / "copy/link/secret"), "~"):
            assert "not_granted" in await tool.refusal("upload", host_path=path, path="x")
        for path in (str(read / "x"), "copy/link/x", "../x"):
            assert "not_granted" in await tool.refusal("download", path="in/sales.csv", host_path=path)

        done = await tool("run_task", file="task.yaml")
        assert (done["outcome"], done["folder"].startswith(str(write))) == ("succeeded", True)
        for change in (
            *({"inputs": [path]} for path in ("../secret", "../missing", "li*/secret", "..\\secret", str(scratch))),
            {"artifacts": [{"path": "x", "schema": "link/secret"}]},
            *({"sandbox": asked} for asked in ({"isolation": "none"}, {"backend": "host"}, {"inherit_auth": True})),
            *(
                {"sandbox": asked}
                for asked in ({"network": "open"}, {"allow": "b.invalid"}, {"fallback_class": "none"})
            ),
            *({"stages": [{"name": "s", "run": "true", **more}]} for more in ({"network": "open"}, {"secrets": ["A"]})),
        ):
            assert "not_granted" in await tool.refusal("run_task", task=TASK | {"inputs": []} | change), change
        for path in ("li*/s*", "li*/missing", "**/s*t", "**/../s*t", "..\\missing"):
            said = await tool.refusal("run_task", task=TASK | {"inputs": [path]})
            assert ("not_granted" in said, "secret" in said) == (True, False), said
        assert "no 's*.x'" in await tool.refusal("run_task", task=TASK | {"inputs": ["*.csv", "s*.x"]})
        assert "not_granted" in await tool.refusal("run_task", task=TASK, files={"../x": ""})
        await tool("run_task", task=TASK | {"sandbox": {"template": "wide"}}, files={"in.txt": "hello"})
        assert own.client.list(task_id="t", include_ended=True)[0].network == "none"


async def stacks_beyond_the_grants(tool, project, outside):
    (outside / "secret").write_text("WORD=private")
    other = str(compose_file(outside / "other", services={"b": IDLE}))
    (project / "link").symlink_to(outside)
    secret = {"s": {"file": "link/secret"}}
    for service, rest in (
        *(({"env_file": [{"path": path, "required": False}]}, {}) for path in ("../secret", "../no", "link/secret")),
        *(({"volumes": [f"{path}:/in:ro"]}, {}) for path in ("..", "./link", "~", "${NOTHING:-/etc}", "../no")),
        ({"volumes": [{"type": "bind", "source": "C:/no", "target": "/in"}]}, {}),
        ({"label_file": "../secret"}, {}),
        ({"secrets": ["s"]}, {"secrets": secret}),
        ({"configs": ["s"]}, {"configs": secret}),
        ({"extends": {"file": other, "service": "b"}}, {}),
        ({}, {"include": [other]}),
        ({}, {"include": [{"path": "compose.yaml", "env_file": "../secret"}]}),
        ({"volumes": ["data:/data"]}, {"volumes": {"data": {"external": True}}}),
        ({"image": "127.0.0.1:1/leak"}, {}),
        ({"image": None, "build": {"dockerfile_inline": "FROM busybox:1"}}, {}),
        ({"cap_add": ["SYS_PTRACE"]}, {}),
        ({"gpus": "all"}, {}),
    ):
        stated = {key: value for key, value in (IDLE | service).items() if value}
        said = await tool.refusal("create_stack", compose=json.dumps({"services": {"a": stated}, **rest}))
        assert "not_granted" in said, (service, rest, said)
    (compose_file(project / "linked", services={"a": IDLE}).parent / ".env").symlink_to(outside / "secret")
    for file in (other, "linked/compose.yaml"):
        assert "--read" in await tool.refusal("create_stack", file=file)
        task = TASK | {"inputs": [], "compose": {"file": file, "service": "a"}}
        assert "--read" in await tool.refusal("run_task", task=task)
    assert "--allow" in await tool.refusal("create_stack", file="compose.yaml", network=True)


@pytest.mark.parametrize("place", ["local"], indirect=True)
async def test_a_stack_keeps_to_what_the_operator_allowed_and_is_deleted_at_the_end(place, scratch):
    variables = {"SEEN": "${FROM_FILE}/${SANDYARD_HOME:-unset}", "SANDYARD_HOME": None}
    app = {**IDLE, "volumes": [".:/project"], "environment": variables, "build": "."}
    compose_file(project := scratch / "project", services={"web": web("served", ports=["80:80"]), "app": app})
    (project / ".env").write_text("FROM_FILE=dotenv")
    foreign = place.client.stacks.create({"services": {"a": {"image": "busybox:1", "command": ["sleep", "600"]}}})
    async with tools_of(place, "--read", project, "--image", "busybox:1", "--max-sandboxes", 3) as tool:
        await stacks_beyond_the_grants(tool, project, scratch)
        assert "not_granted" in await tool.refusal("delete_stack", stack=foreign.id)
        assert [each.id for each in place.client.stacks.list(include_ended=True)] == [foreign.id]

        stack = await tool("create_stack", file="compose.yaml", request_id="mcp-stack")
        repeat = await tool("create_stack", file="compose.yaml", request_id="mcp-stack")
        assert (repeat["stack_id"], stack["state"]) == (stack["stack_id"], "ready")
        assert "--max-sandboxes" in await tool.refusal("create_stack", file="compose.yaml")
        listed = (await tool("list_sandboxes"))["sandboxes"]
        assert {each["service"]: each["sandbox_id"] for each in listed} == stack["services"]
        tool.about = {"sandbox": stack["services"]["app"]}
        done = await tool("run_command", command="wget -qO- web; echo $SEEN$SANDYARD_HOME; rm /project/.env")
        assert (done["stdout"], done["exit_code"], (project / ".env").exists()) == ("served\ndotenv/unset\n", 0, True)
        assert "use delete_stack" in await tool.refusal("delete_sandbox")
        assert (await tool("delete_stack", stack=stack["stack_id"]))["cleanup"] == "confirmed"

        task = TASK | {"compose": {"file": "one.yaml", "service": "a"}}
        one = json.dumps({"services": {"a": IDLE}})
        done = await tool("run_task", task=task, files={"in.txt": "hello", "one.yaml": one})
        assert (done["outcome"], done["cleanup"]) == ("succeeded", "confirmed")
        left = place.client.stacks.connect((await tool("create_stack", compose=one))["stack_id"])
    eventually(lambda: left.info().cleanup == "confirmed")
    assert foreign.info().state == "ready"


async def test_sandyards_own_home_stays_out_of_reach_within_an_allowed_folder(own, scratch):
    own.configure("")
    async with tools_of(own, "--write", scratch) as tool:
        await tool("create_sandbox")
        await tool("write_file", path="home/config.toml", text="# changed")
        for host_path, path in (("home/config.toml", "home/config.toml"), ("home", "home"), (".", ".")):
            assert "Sandyard's own" in await tool.refusal("download", path=path, host_path=host_path)
            assert "Sandyard's own" in await tool.refusal("upload", path="in", host_path=host_path)
            assert "Sandyard's own" in await tool.refusal("run_task", task=TASK | {"inputs": [host_path]})
        assert (await tool("download", path="home", host_path="copy"))["files"] == 1
    assert (own.home / "config.toml").read_text() == ""


async def test_over_http_it_needs_its_token_spends_nothing_unasked_and_cleans_up_at_a_signal(own):
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    own.configure('backends.paid = { driver = "local", price = { per_hour = "1", unit = "USD" } }')
    with listening(own) as (url, token):
        assert httpx2.post(url, json={}, headers={"Authorization": "Bearer wrong"}).status_code == 401
        http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60)
        async with http, Client(streamable_http_client(url, http_client=http), mode="legacy") as client:
            tool = Tools(client)
            for name, arguments in (("create_sandbox", {}), ("run_task", {"task": TASK | {"inputs": []}})):
                assert "only the user can accept" in await tool.refusal(name, **arguments)
                assert "no argument 'confirm'" in await tool.refusal(name, confirm=True, **arguments)
            assert "--allow" in await tool.refusal("create_sandbox", network=True)
            assert own.client.list(include_ended=True) == []
            own.configure("")
            box = own.client.connect((await tool("create_sandbox"))["sandbox_id"])
            await tool.cancel("run_command", lambda: box.info().state == "running", command="sleep 600", wait=600)
            await anyio.to_thread.run_sync(eventually, lambda: box.info().state == "ready")
    assert [info.cleanup for info in own.client.list(include_ended=True)] == ["confirmed"]


def test_over_http_a_foreign_origin_is_refused_even_with_the_token(shared):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    with (
        listening(shared, "--origin", "https://Agent.example:443/") as (url, token),
        httpx2.Client(headers={"Authorization": f"Bearer {token}"}) as http,
    ):
        own, port = url.removesuffix("/mcp"), httpx2.URL(url).port
        for origin in (own, f"http://localhost:{port}", "https://agent.example"):
            assert http.post(url, json=call, headers={"Origin": origin}).status_code == 200
        for origin in ("null", "", "http://agent.example", f"http://127.0.0.1:{port - 1}", f"{own}.example"):
            for method in ("POST", "GET", "DELETE"):
                answer = http.request(method, url, json=call, headers={"Origin": origin})
                assert (answer.status_code, "--origin" in answer.json()["error"]["message"]) == (403, True)
        rebound = {"Origin": f"http://site.example:{port}", "Host": f"site.example:{port}"}
        assert http.post(url, json=call, headers=rebound).status_code == 403
        assert httpx2.post(url, json=call, headers=rebound).status_code == 403
        assert httpx2.post(url, json=call, headers={"Origin": own}).status_code == 401
    assert "SCHEME://HOST" in shared.cli("mcp", "--listen", ":0", "--origin", "*").stderr


async def test_a_bug_in_a_tool_is_an_error_of_the_usual_form(caplog):
    from mcp import Client

    from sandyard.integrations.mcp.serving import ToolServer

    async def divide():
        return 1 / 0

    (server := ToolServer("test")).add_tool(divide)
    async with Client(server) as client:
        assert re.search("INTERNAL.*ZeroDivisionError", await Tools(client).refusal("divide"))
    assert "1 / 0" in caplog.text
