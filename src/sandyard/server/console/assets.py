"""The console's files. No path of a request reaches the file system."""

import hashlib
from pathlib import Path

from fastapi import Response

from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.server.console.addressing import ROOT

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class Assets:
    def __init__(self) -> None:
        self._files = {
            f"{ROOT}/{path.relative_to(_FOLDER)}": (path.read_bytes(), _TYPES[path.suffix])
            for path in _FOLDER.rglob("*")
            if path.suffix in _TYPES
        }
        self._files[ROOT] = self._files[f"{ROOT}/"] = self._files.pop(f"{ROOT}/index.html")

    def answer(self, path: str, cached: str | None) -> Response:
        if path not in self._files:
            raise SandyardError(ErrorCode.NOT_FOUND, "bad_route", f"there is no such page; the console is at {ROOT}")
        content, media_type = self._files[path]
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
        return (
            Response(None, 304, headers) if cached == headers["ETag"] else Response(content, 200, headers, media_type)
        )
