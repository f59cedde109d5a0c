import asyncio
import base64

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox

from support.packages import copy_packages


@pytest.fixture
def sbx(account):
    return Sandbox.create()


def test_cells_share_state_and_give_values_output_and_errors(sbx):
    assert sbx.run_code("x = 41").results == []
    done = sbx.run_code("import os, sys; print('out'); print('err', file=sys.stderr); x + 1")
    assert (done.text, done.logs.stdout, done.logs.stderr, done.execution_count) == ("42", ["out\n"], ["err\n"], 2)
    assert sbx.run_code("os.getcwd() + os.environ['A']", envs={"A": "!"}).text == "/home/user!"
    assert sbx.run_code("{'a': [1]}").results[0].json == {"a": [1]}
    error = sbx.run_code("def f():\n    raise ValueError('bad')\nf()").error
    assert (error.name, error.value, "line 2, in f" in error.traceback) == ("ValueError", "bad", True)
    assert sbx.run_code(f"len('{'x' * 1_000_000}')").text == "1000000"
    assert sbx.run_code("echo $((6 * 7))", language="bash").logs.stdout == ["42\n"]
    with pytest.raises(e2b.SandboxException, match="'python', 'bash' or 'javascript'"):
        sbx.run_code("1", language="r")


def test_contexts_are_apart_and_can_be_restarted_and_removed(sbx):
    sbx.run_code("x = 1")
    context = sbx.create_code_context(cwd="/tmp")
    assert (context.language, sbx.run_code("x", context=context).error.name) == ("python", "NameError")
    assert sbx.run_code("import os; os.getcwd()", context=context).text == context.cwd == "/tmp"
    sbx.restart_code_context(context)
    assert sbx.run_code("os", context=context).error.name == "NameError"
    assert context in sbx.list_code_contexts()
    sbx.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sbx.run_code("1", context=context)
    sbx.pause()
    assert sbx.connect().run_code("x").text == "1"


def test_a_timeout_interrupts_the_cell_and_keeps_the_state(sbx):
    sbx.run_code("import time; x = 1")
    with pytest.raises(e2b.TimeoutException):
        sbx.run_code("time.sleep(600)", timeout=0.5)
    assert sbx.run_code("x", timeout=60).text == "1"


async def test_output_is_streamed_and_a_sandbox_that_ends_under_a_cell_is_no_success(account):
    sbx, lines = await AsyncSandbox.create(), asyncio.Queue()
    running = asyncio.create_task(sbx.run_code("print('early'); import time; time.sleep(600)", on_stdout=lines.put))
    assert (await lines.get()).line == "early\n"
    await sbx.kill()
    with pytest.raises(e2b.TimeoutException, match="killed"):
        await running


def test_plots_come_as_png_from_a_template_that_has_matplotlib(account):
    with account.native.create() as box:
        copy_packages(box, "matplotlib")
        assert box.run_code("from matplotlib.figure import Figure; Figure()").results[0].png.startswith(b"\x89PNG")
        account.native.templates.create("code-interpreter-v1", snapshot=box.snapshot().id)
    sbx, shown = Sandbox.create(), []
    done = sbx.run_code(
        "import matplotlib.pyplot as plt\nplt.plot([1, 2]); plt.show()\nplt.bar(1, 2);", on_result=shown.append
    )
    assert (done.error, done.logs.stderr, shown, len({result.png for result in shown})) == (None, [], done.results, 2)
    assert base64.b64decode(shown[0].png).startswith(b"\x89PNG")
    assert sbx.run_code("1").results[0].formats() == ["text"]


def test_cells_share_packages_and_files_with_commands_and_file_calls(sbx):
    sbx.run_code("import os; os.mkdir('out'); open('out/f', 'w').close()")
    sbx.files.write("out/f", "")
    sbx.files.remove("out")
    sbx.commands.run("where=$(python -m site --user-site); mkdir -p $where; echo x = 1 > $where/installed.py")  # as pip
    assert sbx.run_code("import installed; installed.x").text == "1"
