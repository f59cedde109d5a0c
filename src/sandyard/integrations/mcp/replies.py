"""What tools answer. Each answer is bounded, and its `more` says how to get the rest."""

import base64
import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import ParamSpec

from mcp.types import CallToolResult, ImageContent, TextContent

from sandyard.model.base import Model, to_json
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.units import KIB, MIB

_P = ParamSpec("_P")

MOST_TEXT = 16 * KIB
LARGEST_PICTURE, MOST_PICTURES = 3 * MIB, 4

_PICTURES = {
    b"\x89PNG\r\n\x1a\n": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF87a": "image/gif",
    b"GIF89a": "image/gif",
}


class Reply(Model):
    more: str | None = None


class Box(Reply):
    sandbox_id: str
    name: str | None
    state: str
    cleanup: str
    isolation: str | None
    network: str
    allow: list[str]
    workdir: str | None
    expires_at: datetime | None


class Boxes(Reply):
    sandboxes: list[Box]


class Output(Reply):
    process_id: str
    pid: int | None
    status: str
    exit_code: int | None
    message: str | None
    stdout: str
    stderr: str
    cursor: int
    network_denials: list[str]


class CodeOutput(Reply):
    status: str
    stdout: str
    stderr: str
    values: list[str]
    error: str | None
    state_lost: bool


class Contents(Reply):
    kind: str
    text: str | None = None
    next_offset: int | None = None


class Saved(Reply):
    path: str
    size: int
    files: int = 1


class Url(Reply):
    url: str | None
    expires_at: datetime


class Delivered(Model):
    path: str
    verified: bool
    sha256: str | None
    problems: list[str]
    text: str | None


class TaskResult(Reply):
    outcome: str
    summary: str
    cleanup: str
    stages: dict[str, str]
    artifacts: list[Delivered]
    log: str
    folder: str | None


def picture_type(data: bytes) -> str | None:
    if data[:4] + data[8:12] == b"RIFFWEBP":
        return "image/webp"
    return next((kind for start, kind in _PICTURES.items() if data.startswith(start)), None)


def whole_characters(data: bytes, most: int) -> bytes:
    """At most that many bytes, not cut within a character of UTF-8."""
    end = most
    while len(data) > most and end > max(most - 3, 1) and data[end] & 0xC0 == 0x80:
        end -= 1
    return data[:end]


def clipped(text: str, most: int) -> str:
    """Keeps its start and its end."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[{len(text) - most // 2 * 2:,} characters left out]\n{text[len(text) - most // 2 :]}"


def _result(data: object, pictures: Sequence[bytes], *, is_error: bool) -> CallToolResult:
    text = to_json(data, ensure_ascii=False).encode(errors="replace").decode()
    images = [
        ImageContent(type="image", data=base64.b64encode(each).decode(), mime_type=picture_type(each) or "image/png")
        for each in pictures
    ]
    return CallToolResult(
        content=[TextContent(type="text", text=text), *images], structured_content=json.loads(text), is_error=is_error
    )


def reply(data: Reply, *pictures: bytes) -> CallToolResult:
    return _result(data, pictures, is_error=False)


def with_errors(tool: Callable[_P, Awaitable[CallToolResult]]) -> Callable[_P, Awaitable[CallToolResult]]:
    """An error's hint is a command for a shell, which is the user's to run."""

    @functools.wraps(tool)
    async def guarded(*args: _P.args, **kwargs: _P.kwargs) -> CallToolResult:
        try:
            return await tool(*args, **kwargs)
        except SandyardError as error:
            shown = error.info().model_dump(mode="json", exclude={"hint", "details"}, exclude_none=True)
            if error.code == ErrorCode.CONFIRMATION_REQUIRED:
                cost = error.message.partition("; confirm")[0]
                shown["message"] = f"{cost}; only the user can accept that, by starting `sandyard mcp` with --yes"
            elif error.effect == "unknown":
                shown["more"] = "It may have happened. Look before you repeat it, or repeat it with this request_id."
            return _result({"error": shown | {"message": clipped(shown["message"], 2000)}}, (), is_error=True)

    return guarded
