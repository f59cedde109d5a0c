"""Run by ../test_frameworks.py."""

from smolagents import ChatMessage, Model

from support.frameworks import example, only_loopback  # noqa: F401
from support.packages import copy_packages


class Writing(Model):
    """Writes these cells, and keeps what it is told before each."""

    def __init__(self, *cells):
        super().__init__()
        self.cells, self.told = iter(cells), []

    def generate(self, messages, **_):
        self.told.append(messages[-1].content[0]["text"])
        return ChatMessage("assistant", f"<code>\n{next(self.cells)}\n</code>")


def test_the_example_recovers_from_an_error_and_answers_with_what_its_sandbox_computed(served, monkeypatch):
    client = served.client(role="admin")
    with client.create() as box:
        copy_packages(box, "numpy", "pillow")  # what its executor asks pip for
        client.templates.create("code-interpreter-v1", snapshot=box.snapshot().id, env={"PIP_NO_INDEX": "1"})
    variables = {"API_URL": served.url, "SANDBOX_URL": served.url, "API_KEY": client.api_key, "DOMAIN": "e2b.invalid"}
    for name, value in variables.items():
        monkeypatch.setenv(f"E2B_{name}", value)
    model = Writing("import numpy\ntotal = numpy.sum(numbers)\n!pip install numpy", "1 / 0", "final_answer(total)")
    assert example("smol_agent.py")(model) == 42
    assert "Requirement already satisfied: numpy" in model.told[1]
    assert "ZeroDivisionError" in model.told[2]
    newest = client.list(include_ended=True)[0]
    assert (newest.template, newest.state, client.list()) == ("code-interpreter-v1", "deleted", [])
