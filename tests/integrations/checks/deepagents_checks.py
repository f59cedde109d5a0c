"""Run by ../test_frameworks.py."""

import asyncio

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_tests import integration_tests

from sandyard.integrations.deepagents import SandyardBackend
from sandyard.testing.target import eventually
from support.frameworks import example, only_loopback  # noqa: F401
from support.harness import refusal

RELATIVE = "it expects relative paths, and BaseSandbox.glob gives absolute ones"
CONTRADICTED = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "it expects folders too, and BaseSandbox.glob gives only files",
    "test_write_existing_file_fails": "it expects an error, and BaseSandbox.write overwrites",
}


class TestStandard(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, shared):
        """Not as root, since a check expects a file's mode to stop it."""
        with shared.client.create() as box:
            yield SandyardBackend(box, user="user")

    @pytest.fixture(autouse=True)
    def _expect_failure(self, request):
        if reason := CONTRADICTED.get(request.node.name):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError))


class Calling(BaseChatModel):
    """Makes these calls, and then answers with what the last one gave."""

    calls: list
    _llm_type = property(lambda _: "scripted")

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        made = sum(message.type == "tool" for message in messages)
        calls = [{"name": name, "args": args, "id": str(made)} for name, args in self.calls[made : made + 1]]
        message = AIMessage("" if calls else messages[-1].text, tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


def test_the_example_answers_with_what_its_sandbox_computed(shared):
    write = ("write_file", {"file_path": "/workspace/add.py", "content": "print(sum(map(int, open('n.txt'))))"})
    answer = example("deep_agent.py")(Calling(calls=[write, ("execute", {"command": "python3 add.py"})]))
    assert answer.startswith("42\n")
    assert shared.client.list() == []


def test_output_is_in_order_and_says_how_it_ended(box):
    backend = SandyardBackend(box, timeout=1, max_output=1000)
    assert backend.execute("echo a; echo b >&2; echo c", timeout=0).output == "a\nb\nc\n"
    late = backend.execute("echo so far; sleep 60")
    assert (late.exit_code, late.output.startswith("so far\n\n[sandyard: ")) == (124, True)
    assert backend.execute("kill -TERM $$", timeout=60).exit_code == 143
    assert "syntax error" in backend.execute("if then", timeout=60).output
    assert [backend.execute(f"echo {word}").exit_code for word in ("\0", "\ud83d", "a" * 200_000 + "\0")] == [126] * 3
    long = backend.execute("seq 10000", timeout=60)
    assert (long.truncated, "bytes left out" in long.output, long.output.endswith("10000\n")) == (True, True, True)


def test_an_edit_that_is_longer_than_an_argument_works(box):
    box.files.write("a", "old")
    assert SandyardBackend(box).edit("/workspace/a", "old", "é" * 24_000).error is None
    assert box.files.read_text("a") == "é" * 24_000


async def test_cancelling_kills_the_command(box):
    call = asyncio.create_task(SandyardBackend(box).aexecute("sleep 60"))
    await asyncio.to_thread(eventually, lambda: box.processes(running=True))
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    assert [process.status for process in box.processes()] == ["cancelled"]


def test_a_sandbox_that_has_ended_is_an_error_and_never_a_result(shared):
    with shared.client.create(ttl=1) as box:
        backend = SandyardBackend(box)
        assert refusal(backend.execute, "sleep 60").subtype == "sandbox_expired"
        assert refusal(backend.upload_files, [("/tmp/a", b"")]).subtype == "sandbox_expired"
        assert refusal(backend.download_files, ["/tmp/a"]).subtype == "sandbox_expired"
