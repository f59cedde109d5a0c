"""Reading and writing files, also by a signed URL; and whether a sandbox is running."""

import posixpath
from collections.abc import AsyncIterator
from urllib.parse import quote

from fastapi import Response

from sandyard.backends.contract import Inspects
from sandyard.model.access import Permission
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.sandbox import State
from sandyard.model.validation import raw
from sandyard.server.e2b.addressing import ENVD
from sandyard.server.e2b.bodies import Form, gunzipped
from sandyard.server.e2b.calls import E2bCall, answer, router_at
from sandyard.server.e2b.entries import METADATA, text
from sandyard.server.e2b.errors import not_served
from sandyard.server.e2b.visits import Visit
from sandyard.server.responses import Stream
from sandyard.server.routes.common import needs

router = router_at(ENVD)

_HEADER = "x-metadata-"
_MOST_METADATA, _LONGEST_KEY = 2048, 240
_MOST_FILES = 10_000


@router.get("/health")
@needs(Permission.READINESS)
async def health(call: E2bCall, sandbox: str) -> Response:
    if (record := await call.services.lifecycle.current(call.caller, sandbox)).state != State.READY:
        raise record.info().unusable()
    await call.services.lifecycle.attach(call.caller, sandbox)
    return Response(status_code=204)


@router.get("/files")
@needs(Permission.READ)
async def download(call: E2bCall, sandbox: str) -> Response:
    target = (await call.e2b.visits.enter(call, sandbox)).target(call.exact("path") or "")
    response = Stream(call.services.files.read(call.caller, sandbox, target), "application/octet-stream")
    name = quote(raw(posixpath.basename(target.path)))
    response.raw_headers.append((b"content-disposition", f"attachment; filename*=UTF-8''{name}".encode()))
    return response


def _metadata(call: E2bCall, visit: Visit) -> dict[str, str]:
    found = {name.removeprefix(_HEADER): value for name, value in call.headers.items() if name.startswith(_HEADER)}
    if found and not isinstance(visit.live.plane, Inspects):
        raise not_served("metadata on this sandbox's backend")
    if sum(len(key + value) + 32 for key, value in found.items()) > _MOST_METADATA or not all(
        0 < len(key) <= _LONGEST_KEY for key in found
    ):
        raise invalid(f"metadata can take {_MOST_METADATA:,} bytes, with 32 for each key, and a key {_LONGEST_KEY}")
    return found


async def _write(call: E2bCall, visit: Visit, path: str | None, contents: AsyncIterator[bytes]) -> object:
    if not path:
        raise invalid("path: this is required")
    target, metadata, plane = visit.target(path), _metadata(call, visit), visit.live.plane
    await call.services.files.write(call.step(), visit.id, target, None, contents)
    try:
        for key, value in metadata.items():
            assert isinstance(plane, Inspects)
            async with call.services.lifecycle.using(visit.live):
                await plane.set_xattr(visit.context, target.path, METADATA + key, value.encode("latin-1"))
    except SandyardError as error:
        error.message = f"the file is written, but not all of its metadata: {error.message}"
        raise error.after_acting() from None
    written = {"name": text(posixpath.basename(target.path)), "type": "file", "path": text(target.path)}
    return {**written, "metadata": metadata} if metadata else written  # older SDKs take no further key


@router.post("/files")
@needs(Permission.EXEC)
async def upload(call: E2bCall, sandbox: str) -> Response:
    """With a `path` it takes one file, which is all that a signed URL allows."""
    visit, path = await call.e2b.visits.enter(call, sandbox), call.exact("path")
    kind, encoding = call.headers.get("content-type", ""), call.headers.get("content-encoding", "identity").lower()
    if encoding not in ("gzip", "identity"):
        raise invalid(f"Content-Encoding {encoding[:20]!r} is not served; send gzip, or none")
    pieces = gunzipped(call.pieces()) if encoding == "gzip" else call.pieces()
    if not kind.lower().startswith("multipart/"):
        return answer([await _write(call, visit, path, pieces)])
    form, written = Form(kind, pieces), list[object]()
    while (name := await form.next_file()) is not None:
        if len(written) >= (1 if path else _MOST_FILES):
            limit = "one file where the URL has a path" if path else f"{_MOST_FILES:,} files"
            raise invalid(f"an upload can hold {limit}; those before the limit are written").after_acting()
        written.append(await _write(call, visit, path or name, form.contents()))
    if not written:
        raise invalid("the body has no part named file")
    return answer(written)
