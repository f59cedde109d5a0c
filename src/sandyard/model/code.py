"""Code that runs in a context, which keeps its state from one cell to the next."""

import base64
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, JsonValue

from sandyard.model.base import Input, Model
from sandyard.model.names import Name
from sandyard.model.sizes import Limit
from sandyard.model.units import MIB, Duration, Size
from sandyard.model.validation import Environment, SandboxPath, User

MAX_CODE = 4 * MIB

_ALIASES = {"py": "python", "python3": "python", "sh": "bash", "js": "javascript", "node": "javascript"}

Language = Annotated[
    Literal["python", "bash", "javascript"],
    BeforeValidator(lambda name: _ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else name),
]


class Cell(Input):
    """A piece of code to run in a context, which keeps its variables from one cell to the next."""

    max_body: ClassVar[int] = 12 * MAX_CODE + 8 * MIB  # in JSON, one character can take two \u escapes

    code: Annotated[str, Limit(characters=MAX_CODE)] = Field(max_length=MAX_CODE)
    language: Language | None = Field(default=None, description="By default the context's language, or else python")
    context: Name | None = Field(default=None, description="The context's name; by default the language's name")
    env: Environment = Field(default={}, description="Variables for this cell alone")
    user: User | None = Field(default=None, description="The user whose context runs it; by default the sandbox's")
    timeout: Duration | None = Field(default=None, description="How long it may wait and run until it is interrupted")
    max_output: Annotated[Size, Field(le=256 * MIB)] = Field(default=16 * MIB, description="How much output is kept")


class NewContext(Input):
    """A request to start a code context."""

    language: Language = "python"
    cwd: SandboxPath | None = Field(default=None, description="The working folder; by default the sandbox's")
    user: User | None = Field(default=None, description="The user whom it belongs to; by default the sandbox's")


class CodeContext(Model):
    """An interpreter in a sandbox, which keeps its variables from one cell to the next."""

    id: str
    language: str
    cwd: str


class Printed(Model):
    """A piece of text that a cell wrote to stdout or stderr."""

    stream: Literal["stdout", "stderr"]
    text: str


class Display(Model):
    """A rich output of a cell, such as a table or a picture."""

    main: bool = Field(description="Whether this is the value of the cell's last expression")
    formats: dict[str, JsonValue] = Field(repr=False, description="The data by media type; images and PDFs in base64")

    def _text(self, media_type: str) -> str | None:
        return value if isinstance(value := self.formats.get(media_type), str) else None

    @property
    def text(self) -> str | None:
        return self._text("text/plain")

    @property
    def html(self) -> str | None:
        return self._text("text/html")

    @property
    def png(self) -> bytes | None:
        return base64.b64decode(data) if (data := self._text("image/png")) else None


class CodeError(Model):
    """An exception that a cell raised."""

    name: str = Field(description="The exception's type")
    value: str = Field(description="The exception's message")
    traceback: str


class Ending(Model):
    """The outcome of a cell."""

    status: Literal["ok", "error", "timed_out", "interrupted", "died"]
    execution_count: int = Field(description="The cell's number among those that its interpreter has run, or 0")
    state_lost: bool = Field(description="Whether the interpreter ended since the last cell, and lost its variables")
    truncated: bool = Field(description="Whether output past `max_output` was dropped")


class CodeResult(Ending):
    """The outcome and output of a cell. Code that fails is a result, not an error."""

    process_id: str
    stdout: str
    stderr: str
    results: list[Display] = Field(description="The cell's rich outputs, in order")
    error: CodeError | None
    output_lost: bool = Field(default=False, description="Whether it is `truncated` with no `max_output` stated")

    @property
    def ok(self) -> bool:
        return self.status == "ok" and not self.output_lost

    @property
    def text(self) -> str | None:
        """Return the value of the cell's last expression, as text."""
        return next((result.text for result in self.results if result.main), None)
