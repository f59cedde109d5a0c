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
        page, media_type = self._files.pop(f"{ROOT}/index.html")
        # Or a browser would learn of each module only from the one that imports it, a round trip later.
        modules = (path for path in sorted(self._files) if path.endswith(".js") and path.encode() not in page)
        links = "".join(f'<link rel="modulepreload" href="{path}">' for path in modules).encode()
        self._files[ROOT] = self._files[f"{ROOT}/"] = page.replace(b"</head>", links + b"</head>"), media_type

    def answer(self, path: str, cached: str | None) -> Response:
        if path not in self._files:
            raise SandyardError(ErrorCode.NOT_FOUND, "bad_route", f"there is no such page; the console is at {ROOT}")
        content, media_type = self._files[path]
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
        return (
            Response(None, 304, headers) if cached == headers["ETag"] else Response(content, 200, headers, media_type)
        )
