"""Both official TypeScript SDKs against `sandyard mcp`. They check more of a result than the Python SDK does."""

import base64
import json
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.harness import SANDYARD
from support.mcp import listening
from support.node import node_path, packages_of

pytestmark = [pytest.mark.engines, pytest.mark.timeout(600)]  # the first installs Node.js and the SDKs

JS = Path(__file__).parent / "js"
SDKS = {
    "1.x": {"sdk": "1.x"},
    "2.x": {"sdk": "2.x", "negotiation": {"pin": "2026-07-28"}},
    "2.x-legacy": {"sdk": "2.x", "negotiation": "legacy"},
}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(100)
SHOW = f"class Picture:\n def __init__(self, size): self._repr_png_ = lambda: {PNG!r}.ljust(size, b'x')\n"
LARGEST = 3 << 20


def task(command, *artifacts):
    stages = [{"name": "make", "run": command}]
    checked = [{"path": path, "check": f"test -s {path}"} for path in artifacts]
    return {"name": "t", "deliverable": "files", "stages": stages, "artifacts": checked}


class Agent:
    """Notes which tools it has seen succeed and fail."""

    def __init__(self, relay):
        self._relay, self.succeeded, self.failed, self.pictures = relay, set(), set(), []
        self.tools = {tool["name"] for tool in self.read()["tools"]}

    def read(self):
        return json.loads(self._relay.stdout.readline())

    def send(self, tool, **arguments):
        print(json.dumps({"name": tool, "arguments": arguments}), file=self._relay.stdin, flush=True)

    def result(self, *, is_error):
        while "progress" in (result := self.read()):
            pass
        assert "thrown" not in result, result
        text, *images = result["content"]
        assert result.get("isError", False) == is_error, text
        self.pictures = [base64.b64decode(image["data"]) for image in images]
        # Where there is structured content, Claude Code and others show their model nothing else.
        assert result.get("structuredContent") == (None if images else json.loads(text["text"]))
        return json.loads(text["text"])

    def call(self, tool, **arguments):
        self.send(tool, **arguments)
        self.succeeded.add(tool)
        return self.result(is_error=False)

    def error_code(self, tool, **arguments):
        self.send(tool, **arguments)
        self.failed.add(tool)
        return self.result(is_error=True)["error"]["code"]


@contextmanager
def agent_of(installation, sdk, transport, *flags):
    with ExitStack() as stack:
        if transport == "stdio":
            server = {"stdio": [*SANDYARD, "mcp", *map(str, flags)]}
        else:
            server = dict(zip(("url", "token"), stack.enter_context(listening(installation, *flags)), strict=True))
        modules = packages_of(JS / "package.json") / "node_modules"
        relay = subprocess.Popen(
            ["node", JS / "relay.cjs", json.dumps(SDKS[sdk] | server)],
            env=installation.env | {"PATH": node_path(), "NODE_PATH": str(modules)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        yield Agent(stack.enter_context(relay))
    assert relay.returncode == 0


def combinations(*usual):
    """Those that are not named are marked `long`."""
    pairs = [(sdk, transport) for sdk in SDKS for transport in ("stdio", "http")]
    cases = [pytest.param(*pair, marks=[] if pair in usual else [pytest.mark.long]) for pair in pairs]
    return pytest.mark.parametrize(("sdk", "transport"), cases)


@combinations(("1.x", "stdio"), ("2.x", "http"))
def test_each_tools_result_and_error_reach_the_caller(shared, scratch, sdk, transport):
    with agent_of(shared, sdk, transport, "--write", scratch) as agent:
        assert agent.error_code("create_sandbox", network=True) == "PERMISSION_DENIED"
        box = agent.call("create_sandbox")["sandbox_id"]
        assert [each["sandbox_id"] for each in agent.call("list_sandboxes")["sandboxes"]] == [box]
        assert agent.error_code("list_sandboxes", all=True) == "INVALID_ARGUMENT"
        process = agent.call("run_command", sandbox=box, command="echo hello")["process_id"]
        for tool, arguments, expected in (
            ("run_command", {"command": "exit 3"}, {"exit_code": 3}),
            ("read_output", {"process_id": process}, {"stdout": "hello\n"}),
            ("run_code", {"code": "6 * 7"}, {"values": ["42"]}),
            ("write_file", {"path": "a", "text": "one"}, {"size": 3}),
            ("edit_file", {"path": "a", "old": "one", "new": "three"}, {"size": 5}),
            ("download", {"path": "a", "host_path": "copy"}, {"size": 5}),
            ("upload", {"host_path": "copy", "path": "b"}, {"size": 5}),
            ("read_file", {"path": "b"}, {"text": "three"}),
            ("expose_port", {"port": 8000}, {"more": None}),
            ("delete_sandbox", {}, {"cleanup": "confirmed"}),
        ):
            assert agent.error_code(tool, sandbox="absent", **arguments) == "NOT_FOUND"
            assert agent.error_code(tool, **arguments) == "INVALID_ARGUMENT"
            assert expected.items() <= agent.call(tool, sandbox=box, **arguments).items()
        assert agent.call("run_task", task=task("echo done > out", "out"))["artifacts"][0]["text"] == "done\n"
        assert agent.error_code("run_task") == "INVALID_ARGUMENT"
        assert agent.succeeded == agent.failed == agent.tools
        assert agent.error_code("run_comand", command="true") == "NOT_FOUND"


@combinations(("2.x", "stdio"))
def test_pictures_arrive_alone_and_fit_in_one_message(shared, sdk, transport):
    """Over stdio, both SDKs close the connection at a message of more than 10 MiB."""
    with agent_of(shared, sdk, transport) as agent:
        box = agent.call("create_sandbox")["sandbox_id"]
        shared.client.connect(box).files.write("picture", PNG)
        assert (agent.call("read_file", sandbox=box, path="picture")["kind"], agent.pictures) == ("image/png", [PNG])
        code = f"{SHOW}for size in {[LARGEST - 200, LARGEST, LARGEST, 200]}: display(Picture(size))"
        assert "1 of its 4 pictures" in agent.call("run_code", sandbox=box, code=code)["more"]
        assert [*map(len, agent.pictures)] == [LARGEST - 200, LARGEST, 200]
        make = rf"for name in a b c d; do printf '\211PNG\r\n\032\n' > $name; truncate -s {LARGEST} $name; done"
        assert "not shown" in agent.call("run_task", task=task(make, *"abcd"))["more"]
        assert [*map(len, agent.pictures)] == [LARGEST, LARGEST]


@pytest.mark.long
@pytest.mark.parametrize(("sdk", "transport"), [("1.x", "stdio"), ("2.x", "http")])
def test_a_long_call_reports_progress_so_that_its_client_can_go_on_waiting(shared, sdk, transport):
    with agent_of(shared, sdk, transport) as agent:
        box = agent.call("create_sandbox")["sandbox_id"]
        agent.send("run_command", sandbox=box, command="until [ -e go ]; do sleep 0.1; done")
        assert agent.read()["progress"] > 0
        shared.client.connect(box).files.write("go", "")
        assert agent.result(is_error=False)["exit_code"] == 0
