"""The results of tools. Each is bounded in size, and its `more` says how to get the rest."""

import base64
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from mcp.types import CallToolResult, ImageContent, TextContent

from sandyard.model.base import Model, to_json
from sandyard.model.errors import Effect, ErrorCode, SandyardError
from sandyard.model.units import KIB, MIB

MOST_TEXT = 16 * KIB
LARGEST_PICTURE = 3 * MIB
_MOST_PICTURES = 4
# This is 8 MiB in base64. Over stdio, the TypeScript SDKs close the connection at a message of more than 10 MiB.
_MOST_PICTURE_BYTES = 6 * MIB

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
    stack_id: str | None
    service: str | None


class Boxes(Reply):
    sandboxes: list[Box]


class Services(Reply):
    stack_id: str
    state: str
    cleanup: str
    services: dict[str, str]  # each one's sandbox
    expires_at: datetime | None
    warnings: list[str]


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
    left_out: list[str] | None = None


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


class Error(Reply):
    code: str
    subtype: str
    message: str
    retryable: bool
    effect: Effect
    request_id: str | None = None
    sandbox_id: str | None = None
    process_id: str | None = None


def allowing_errors(schema: dict[str, Any]) -> dict[str, Any]:
    """Widen a tool's output schema to its errors, which the TypeScript SDK 1.x checks against it too."""
    widened = schema | {
        "properties": schema["properties"] | {"error": Error.model_json_schema()},
        "anyOf": [{"required": schema["required"]}, {"required": ["error"]}],
    }
    del widened["required"]
    return widened


def has_room_for(picture: bytes, chosen: Sequence[bytes]) -> bool:
    """Return whether a result that has the `chosen` pictures can take this one too."""
    total = len(picture) + sum(map(len, chosen))
    return len(picture) <= LARGEST_PICTURE and len(chosen) < _MOST_PICTURES and total <= _MOST_PICTURE_BYTES


def picture_type(data: bytes) -> str | None:
    if data[:4] + data[8:12] == b"RIFFWEBP":
        return "image/webp"
    return next((kind for start, kind in _PICTURES.items() if data.startswith(start)), None)


def whole_characters(data: bytes, most: int) -> bytes:
    """Return at most `most` bytes, without cutting a UTF-8 character."""
    end = most
    while len(data) > most and end > max(most - 3, 0) and data[end] & 0xC0 == 0x80:
        end -= 1
    return data[:end]


def clipped(text: str, most: int) -> str:
    """Shorten a text to its start and its end."""
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[{len(text) - most // 2 * 2:,} characters left out]\n{text[len(text) - most // 2 :]}"


def _result(data: object, pictures: Sequence[bytes], *, is_error: bool) -> CallToolResult:
    """Build a result. One with pictures has no structured content, since many clients would show only that.

    A tool that can return pictures therefore declares no output schema, which would make it compulsory.
    """
    text = to_json(data, ensure_ascii=False).encode(errors="replace").decode()
    images = [
        ImageContent(type="image", data=base64.b64encode(each).decode(), mime_type=picture_type(each) or "image/png")
        for each in pictures
    ]
    return CallToolResult(
        content=[TextContent(type="text", text=text), *images],
        structured_content=None if images else json.loads(text),
        is_error=is_error,
    )


def reply(data: Reply, *pictures: bytes) -> CallToolResult:
    return _result(data, pictures, is_error=False)


def refusal(error: SandyardError) -> CallToolResult:
    """Build an error's result, without the advice that only a shell or a program can follow."""
    shown = error.info().model_dump(mode="json", include=set(Error.model_fields), exclude_none=True)
    if error.code == ErrorCode.CONFIRMATION_REQUIRED:
        cost = error.details.get("reason", error.message)
        shown["message"] = f"{cost}; only the user can accept that, by starting `sandyard mcp` with --yes"
    elif error.effect == "unknown":
        shown["more"] = "It may have happened. Look before you repeat it, or repeat it with this request_id."
    return _result({"error": shown | {"message": clipped(shown["message"], 2000)}}, (), is_error=True)
