"""The routes that read and write files, also by a signed URL, and a sandbox's health check."""

import posixpath
from base64 import b64encode
from collections.abc import AsyncIterator
from urllib.parse import quote

from starlette.responses import Response

from sandyard.model.access import Permission
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.files import SetAttribute
from sandyard.model.validation import parse, raw
from sandyard.server.api.e2b.addressing import ENVD, route_prefix
from sandyard.server.api.e2b.bodies import Form, gunzipped
from sandyard.server.api.e2b.calls import E2bCall, answer
from sandyard.server.api.e2b.entries import METADATA_PREFIX, valid_utf8
from sandyard.server.api.e2b.errors import not_served
from sandyard.server.api.e2b.users import Acting, UserContext
from sandyard.server.api.operation import Operations
from sandyard.server.api.outputs import Stream
from sandyard.server.api.v1 import files, sandboxes

operations = Operations()

_PREFIX = route_prefix(ENVD)
_HEADER = "x-metadata-"
_MOST_METADATA = 2048
_LONGEST_KEY = 240
_MOST_FILES = 10_000


@operations.add(f"GET {_PREFIX}/health", Permission.READINESS)
async def health(call: E2bCall, sandbox: str) -> None:
    info = await sandboxes.describe_sandbox(call.for_lookup(), sandbox)
    if not info.usable:
        raise info.unusable()
    await sandboxes.describe_boot(call.for_lookup(), sandbox)


@operations.add(f"GET {_PREFIX}/files", Permission.READ)
async def download(call: E2bCall, sandbox: str, context: Acting) -> Response:
    target = context.target(call.query("path") or "")
    response = Stream(await files.read_file(call, sandbox, target), "application/octet-stream")
    name = quote(raw(posixpath.basename(target.path)))
    response.raw_headers.append((b"content-disposition", f"attachment; filename*=UTF-8''{name}".encode()))
    return response


def _metadata(call: E2bCall, context: UserContext) -> dict[str, str]:
    found = {name.removeprefix(_HEADER): value for name, value in call.headers.items() if name.startswith(_HEADER)}
    if found and not context.boot.info.extended_attributes:
        raise not_served("metadata on this sandbox's backend")
    size = sum(len(key + value) + 32 for key, value in found.items())
    if size > _MOST_METADATA or not all(0 < len(key) <= _LONGEST_KEY for key in found):
        raise invalid(f"metadata can take {_MOST_METADATA:,} bytes, with 32 for each key, and a key {_LONGEST_KEY}")
    return found


async def _write(call: E2bCall, context: UserContext, path: str | None, contents: AsyncIterator[bytes]) -> object:
    if not path:
        raise invalid("path: this is required")
    target = context.target(path)
    metadata = _metadata(call, context)
    await files.write_file(call, context.sandbox_id, target, contents)
    try:
        for key, value in metadata.items():
            attribute = {"name": METADATA_PREFIX + key, "value_base64": b64encode(value.encode("latin-1")).decode()}
            await files.set_attribute(call, context.sandbox_id, parse(SetAttribute, dict(target) | attribute))
    except SandyardError as error:
        error.message = f"the file is written, but not all of its metadata: {error.message}"
        raise error.after_acting() from None
    written = {"name": valid_utf8(posixpath.basename(target.path)), "type": "file", "path": valid_utf8(target.path)}
    return {**written, "metadata": metadata} if metadata else written  # older SDKs take no further key


@operations.add(f"POST {_PREFIX}/files", Permission.EXEC)
async def upload(call: E2bCall, context: Acting) -> Response:
    """Write the files in the body. With a `path` there can be only one, which is all that a signed URL allows."""
    path = call.query("path")
    kind = call.headers.get("content-type", "")
    encoding = call.headers.get("content-encoding", "identity").lower()
    if encoding not in ("gzip", "identity"):
        raise invalid(f"Content-Encoding {encoding[:20]!r} is not served; send gzip, or none")
    pieces = gunzipped(call.pieces()) if encoding == "gzip" else call.pieces()
    if not kind.lower().startswith("multipart/"):
        return answer([await _write(call, context, path, pieces)])
    form = Form(kind, pieces)
    written: list[object] = []
    while (name := await form.next_file()) is not None:
        if len(written) >= (1 if path else _MOST_FILES):
            limit = "one file where the URL has a path" if path else f"{_MOST_FILES:,} files"
            raise invalid(f"an upload can hold {limit}; those before the limit are written").after_acting()
        written.append(await _write(call, context, path or name, form.contents()))
    if not written:
        raise invalid("the body has no part named file")
    return answer(written)
