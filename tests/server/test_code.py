import asyncio
import json
import shutil

import pytest

from sandyard import AsyncSandbox
from sandyard.client._sync import runtime
from sandyard.model.code import MAX_CODE
from support.harness import refusal


def test_state_values_output_and_displays(box):
    assert box.run_code("import os, subprocess; x = 41").text is None
    shown = "class A:\n def _repr_html_(self): return '<b>'\n def _repr_png_(self): return b'\\x89'\n"
    result = box.run_code(f"{shown}print('é', end=''); display(A()); os.system('echo child >&2'); x + 1")
    assert (result.ok, result.stdout, result.stderr, result.text, result.execution_count) == (
        True,
        "é",
        "child\n",
        "42",
        2,
    )
    assert (result.results[0].html, result.results[0].png, result.results[0].main) == ("<b>", b"\x89", False)
    assert (box.run_code("_").text, box.run_code("x;").text, box.run_code("").ok) == ("42", None, True)
    assert [box.run_code(code).text for code in ("x  # no;", "'é'; x ; # yes")] == ["41", None]
    assert box.run_code("import asyncio\nawait asyncio.sleep(0, x)").text == "41"
    assert box.run_code("import pickle; type(pickle.loads(pickle.dumps(A()))).__name__").text == "'A'"
    assert [box.run_code("os.getenv('A')", env=env).text for env in ({"A": "b"}, None)] == ["'b'", None]


def test_a_notebooks_lines_work_and_the_same_text_in_a_string_stays(box):
    result = box.run_code("%matplotlib inline\n%cd /tmp\n%env A=b\nif 1:\n  !echo $A $PWD\n'''\n!x'''")
    assert (result.stdout, result.text) == ("b /tmp\n", repr("\n!x"))
    assert "not supported" in box.run_code("%timeit 1").error.value


@pytest.mark.parametrize(
    ("code", "name"), [("1 / 0", "ZeroDivisionError"), ("x = (", "SyntaxError"), ("exit(3)", "SystemExit")]
)
def test_code_that_fails_is_a_result_whose_traceback_is_its_own(box, code, name):
    result = box.run_code(f"y = 1\n{code}")
    assert (result.status, result.state_lost, result.error.name) == ("error", False, name)
    assert result.error.traceback.split("File ")[1].startswith('"<cell 1>", line 2') and code in result.error.traceback


def test_a_timeout_keeps_the_state_and_an_interpreter_that_ends_says_so(box):
    box.run_code("import os, time; x = 1")
    result = box.run_code("while 1: print('x' * 1000)", timeout=0.5, max_output=10_000)
    assert (result.status, result.truncated, 0 < len(result.stdout) <= 10_000) == ("timed_out", True, True)
    died = box.run_code("print(x); os._exit(3)")
    assert (died.status, died.state_lost, died.stdout, "exited with 3" in died.error.value) == (
        "died",
        True,
        "1\n",
        True,
    )
    pid = box.run_code("import os; os.getpid()").text
    box.exec(f"kill -KILL {pid}; while kill -0 {pid}; do sleep 0.01; done")
    assert box.run_code("1").state_lost


def test_a_cell_that_ignores_interrupts_is_killed(box):
    box.run_code("import signal, time")
    result = box.run_code("signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)", timeout=1)
    assert (result.status, result.state_lost, box.run_code("1").text) == ("timed_out", True, "1")


def test_a_repeated_cell_runs_once(box):
    box.run_code("x = 0")
    first, second = (box.run_code("x += 1; x", request_id=box.id) for _ in range(2))
    assert (first, box.run_code("x").text, box.info().state) == (second, "1", "ready")


def test_contexts_and_languages(box):
    context = box.contexts.create("bash", cwd="/tmp")
    assert box.run_code("a=1; false", context=context).error.value == "exit status 1"
    assert box.run_code("sleep 600; a=2", context=context, timeout=0.3).status == "timed_out"
    assert box.run_code('echo $a $PWD "$B"', context=context, env={"B": "'$x"}).stdout == "1 /tmp '$x\n"
    assert (box.run_code("echo $a", language="sh").stdout, len(box.contexts.list())) == ("\n", 2)
    box.contexts.restart(context)
    assert box.run_code("echo $a", context=context).stdout == "\n"
    assert "runs bash" in refusal(box.run_code, "1", context=context, language="python").message
    box.contexts.remove(context)
    assert refusal(box.run_code, "1", context=context).subtype == "context_not_found"
    assert "working folder" in refusal(box.contexts.create, cwd="/nowhere").message
    assert refusal(box.run_code, "1", language="cobol").code == "INVALID_ARGUMENT"


@pytest.mark.skipif(not shutil.which("node", path="/usr/bin:/usr/local/bin"), reason="this machine has no node")
def test_javascript(box):
    for _ in range(2):
        result = box.run_code("let a = await Promise.resolve({b: 1}); console.log('hi'); a", language="js")
        assert (result.stdout, result.text) == ("hi\n", "{ b: 1 }")
    assert box.run_code("a.b.c.d", language="js").error.name == "TypeError"


def test_a_missing_python_and_a_kernel_manager_that_dies_are_errors(shared):
    with shared.client.create(env={"PATH": "/nowhere"}) as box:
        assert refusal(box.run_code, "1").subtype == "no_python"
    with shared.client.create() as box:
        assert (
            refusal(box.run_code, "import os, time; os.kill(os.getppid(), 9); time.sleep(9)").code == "OUTCOME_UNKNOWN"
        )
        assert box.run_code("1").text == "1"


async def test_cancelling_interrupts_the_cell_and_others_wait_their_turn(shared):
    async with AsyncSandbox.create() as box:
        began = asyncio.Event()
        slow = asyncio.create_task(
            box.run_code("import time; print(); time.sleep(600)", on_output=lambda _: began.set())
        )
        await began.wait()
        waited = await box.run_code("x = 1", timeout=0.2)
        assert (waited.status, waited.execution_count) == ("timed_out", 0)
        slow.cancel()
        assert (await box.run_code("time.__name__, 'x' in dir()")).text == "('time', False)"


def test_a_bash_cell_cannot_trip_over_its_interpreter(box):
    for code in ("a=1; continue", "break", "exec " + " ".join(f"{fd}>/dev/null" for fd in range(3, 10))):
        assert box.run_code(code, language="bash", timeout=10).ok
    assert box.run_code("echo $a", language="bash").stdout == "1\n"


def test_a_value_that_json_cannot_hold_is_still_shown_as_text(box):
    for code in ("x = []\nfor _ in range(400): x = [x]\nx", "type('A', (), {'_repr_json_': lambda _: {(1,): 2}})()"):
        assert [*box.run_code(code).results[0].formats] == ["text/plain"]


def test_a_file_that_is_named_like_a_module_does_not_keep_the_interpreter_from_starting(box):
    box.exec("echo 'raise SystemExit' | tee token.py signal.py ast.py; echo x = 1 > mine.py", check=True)
    assert box.run_code("import mine; mine.x").text == "1"


def test_the_longest_cell_runs_once_even_if_each_character_needs_two_escapes(box):
    box.run_code("runs = 0")
    code = "runs += 1; runs, len('" + "\N{SNAKE}" * (MAX_CODE - 24) + "')"
    results = [box.run_code(code, request_id=box.id).text for _ in range(2)]
    assert (len(code), results) == (MAX_CODE, [f"(1, {MAX_CODE - 24})"] * 2)
    assert refusal(box.run_code, code + " ").code == "INVALID_ARGUMENT"


def test_output_past_the_default_limit_is_lost_and_past_a_stated_one_is_not(box):
    code = "print('x' * (17 << 20))"
    unstated, stated = box.run_code(code), box.run_code(code, max_output="1K")
    assert (unstated.truncated, unstated.ok, stated.truncated, stated.ok) == (True, False, True, True)


def test_text_that_is_not_unicode_is_still_shown(box):
    result = box.run_code("display({'\\udcff': '\\udcff'}); raise ValueError('\\udcff')")
    assert (len(result.results), result.error.value) == (1, "\udcff")


SLOW = "import time; runs = globals().get('runs', 0) + 1\nfor word in 'abc': print(word); time.sleep(0.2)\nruns"


@pytest.mark.parametrize("at", [b'"type":"process"', b'"text":"b', b'"type":"end"'])
def test_a_broken_connection_is_resumed_and_no_output_comes_twice(relay, relayed, at):
    relay.spoil(at)
    result = relayed.run_code(SLOW)
    assert (result.stdout, result.text, relay.faults) == ("a\nb\nc\n", "1", [])


def test_a_connection_that_stays_broken_leaves_the_outcome_unknown(relay, relayed, monkeypatch):
    monkeypatch.setattr(runtime, "sleep", lambda _: None)
    relay.spoil(b'"text":"b', then_refuse=True)
    error = refusal(relayed.run_code, SLOW)
    assert (error.code, error.process_id[:5]) == ("OUTCOME_UNKNOWN", "proc_")


def test_ctrl_c_before_the_first_line_still_interrupts_the_cell(relay, relayed, monkeypatch):
    def ctrl_c(_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    relay.spoil(b'"type":"process"')
    monkeypatch.setattr(runtime, "sleep", ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        relayed.run_code("import time; time.sleep(600)")
    assert relayed.processes(running=True) == []


def test_a_cell_outlives_its_server(own):
    def crash(output):
        if getattr(output, "text", "").startswith("a"):
            own.kill_server()

    result = own.client.create().run_code(SLOW, on_output=crash)
    assert (result.stdout, result.text) == ("a\nb\nc\n", "1")


def test_a_repeated_change_to_a_context_acts_once(box):
    first, second = (box.contexts.create(request_id=f"{box.id}-create") for _ in range(2))
    box.contexts.restart(first, request_id=f"{box.id}-restart")
    box.run_code("x = 1", context=first)
    box.contexts.restart(first, request_id=f"{box.id}-restart")
    assert (second, box.contexts.list(), box.run_code("x", context=first).text) == (first, [first], "1")
    assert refusal(box.contexts.remove, first, request_id=f"{box.id}-restart").subtype == "request_id_reused"


def test_plain_http_runs_interrupts_and_reads_on(http, shared):
    with shared.client.create(name="cells-by-name") as box:
        route, key = "/v1/sandboxes/cells-by-name/cells", {"Idempotency-Key": box.id}
        cell = {"code": "import time; x = 1; display(x); time.sleep(600)"}
        assert http.post(route, json=cell, headers=key, params={"cursor": 1}).status_code == 400
        with http.stream("POST", route, json=cell, headers=key) as answer:
            lines = map(json.loads, answer.iter_lines())
            process, shown = next(lines)["process"], next(lines)
        assert shown == {"type": "display", "cursor": 1, "main": False, "formats": {"text/plain": "1"}}
        assert http.post(f"{route}/{process['process_id']}/interrupt").json()["ended_at"]
        first, raised, end = map(
            json.loads, http.post(route, json=cell, headers=key, params={"cursor": 1}).iter_lines()
        )
        assert (first["process"]["process_id"], first["process"]["replayed"]) == (process["process_id"], True)
        assert (raised["type"], raised["name"], end["status"]) == ("exception", "KeyboardInterrupt", "interrupted")
        assert http.post(route, json={"code": "x"}, headers=key).json()["error"]["subtype"] == "request_id_reused"
        assert box.run_code("x").text == "1"
