"""Code that runs in a context, which keeps its state from one cell to the next."""

import base64
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue

from sandyard.model.base import Input, Model
from sandyard.model.names import Name
from sandyard.model.units import MIB, Duration, Size
from sandyard.model.validation import Environment, SandboxPath

_ALIASES = {"py": "python", "python3": "python", "sh": "bash", "js": "javascript", "node": "javascript"}

Language = Annotated[
    Literal["python", "bash", "javascript"],
    BeforeValidator(lambda name: _ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else name),
]


class Cell(Input):
    code: str = Field(max_length=4 * MIB)
    language: Language | None = Field(default=None, description="By default its context's, or else python")
    context: Name | None = Field(default=None, description="By default the one that is named after its language")
    env: Environment = {}
    timeout: Duration | None = None
    max_output: Annotated[Size, Field(le=256 * MIB)] = 16 * MIB


class NewContext(Input):
    language: Language = "python"
    cwd: SandboxPath | None = None


class CodeContext(Model):
    id: str
    language: str
    cwd: str


class Printed(Model):
    stream: Literal["stdout", "stderr"]
    text: str


class Display(Model):
    """Something that a cell showed, or with `main` the value of its last expression."""

    main: bool
    formats: dict[str, JsonValue] = Field(repr=False, description="By media type. Pictures and PDFs are in base64")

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
    name: str
    value: str
    traceback: str


class Ending(Model):
    status: Literal["ok", "error", "timed_out", "interrupted", "died"]
    execution_count: int = Field(description="Its number among the cells that its interpreter has run; 0 if none did")
    state_lost: bool = Field(description="Its interpreter ended since the last cell, and what was defined is gone")
    truncated: bool = Field(description="What came after `max_output` is missing")


class CodeResult(Ending):
    """Code that fails is a result."""

    process_id: str
    stdout: str
    stderr: str
    results: list[Display]
    error: CodeError | None

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def text(self) -> str | None:
        """The value of its last expression."""
        return next((result.text for result in self.results if result.main), None)
