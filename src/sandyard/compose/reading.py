"""Finds a project's Compose files, its variables and its name, and reads it as Docker Compose does."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sandyard.compose.env_files import with_env_files
from sandyard.compose.merging import merged
from sandyard.compose.nodes import Node
from sandyard.compose.project import Project, Text
from sandyard.compose.resolving import resolve
from sandyard.compose.schema import DOCUMENT
from sandyard.compose.scope import Scope, decoded
from sandyard.compose.syntax import parse
from sandyard.model.errors import invalid

NAMES = "compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"
_OVERRIDES = [f"{stem}.override.{suffix}" for stem in ("compose", "docker-compose") for suffix in ("yml", "yaml")]


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(path))


def _default_files(folders: Sequence[Path], scope: Scope) -> list[Path]:
    """Return the file with a default name in the first folder that has one, and its override."""
    for folder in folders:
        found = [[name for name in names if os.path.isfile(folder / name)] for names in (NAMES, _OVERRIDES)]
        if found[0]:
            for first, *others in filter(None, found):
                if others:
                    scope.warn(Node(None, first), f"it is read in place of {' and '.join(others)}")
            return [folder / names[0] for names in found if names]
    above = " or above it" if len(folders) > 1 else ""
    raise invalid(f"there is no Compose file in {folders[0]}{above}; add a compose.yaml, or name the file")


def _with_dotenv(scope: Scope, folder: Path) -> Scope:
    is_off = scope.variables.get("COMPOSE_DISABLE_ENV_FILE", "").lower() in ("1", "t", "true")
    is_there = os.path.lexists(path := folder / ".env") and scope.check_path(path).exists() and not path.is_dir()
    return with_env_files(scope, [path] if is_there and not is_off else [])


def _split(scope: Scope, variable: str, separator: str = ",") -> list[str]:
    return [part.strip() for part in scope.variables.get(variable, "").split(separator) if part.strip()]


def _name(given: str | None, documents: Sequence[Node], scope: Scope) -> str:
    def cleaned(text: str) -> str:
        return re.sub(r"[^a-z0-9_-]", "", text.lower()).lstrip("_-")

    if given := given or scope.variables.get("COMPOSE_PROJECT_NAME"):
        if given != cleaned(given):
            rule = "use lower-case letters, digits, - and _, and start with a letter or a digit"
            raise invalid(f"{given[:80]!r} is not a valid name for a Compose project; {rule}")
        return given
    stated = [each.at("name") for each in documents if isinstance(each.get("name"), str) and each.get("name")]
    if name := (cleaned(scope.fill(stated[-1])) if stated else "") or cleaned(scope.folder.name):
        return name
    raise documents[0].error(f"the folder {scope.folder} gives the project no name; add a top-level `name`")


def read_project(
    sources: Sequence[str | os.PathLike[str] | Text] = (),
    *,
    folder: Path | None = None,
    name: str | None = None,
    variables: Mapping[str, str] | None = None,
    env_files: Sequence[Path] = (),
    profiles: Sequence[str] = (),
    services: Sequence[str] = (),
    check_path: Callable[[Path], Path] = Path,
) -> Project:
    """Read the sources, each overriding those before it. A source that is a folder means the default names in it.

    With no source, use COMPOSE_FILE, or look in `folder` or the current folder, and then above it. Relative paths in
    the files start at `folder`, by default the first file's. `variables` defaults to this process's environment, and
    `env_files` are read in place of `.env`. `services` selects those services and what they depend on.
    `check_path` gets every path that the project names, and may raise.
    """
    start = _absolute(folder or ".")
    scope = Scope(start, start, dict(os.environ if variables is None else variables), check_path)
    named_env_files = [_absolute(path) for path in env_files or _split(scope, "COMPOSE_ENV_FILES")]
    scope = with_env_files(scope, named_env_files)
    if is_search := not sources:
        scope = scope if named_env_files else _with_dotenv(scope, start)  # it may set COMPOSE_FILE
        listed = _split(scope, "COMPOSE_FILE", scope.variables.get("COMPOSE_PATH_SEPARATOR") or os.pathsep)
        sources = listed or _default_files([start, *start.parents], scope)
    files: list[Path | Text] = []
    for source in (each if isinstance(each, Text) else _absolute(each) for each in sources):
        files += _default_files([source], scope) if isinstance(source, Path) and os.path.isdir(source) else [source]
    folder = start if folder else next((file.parent for file in files if isinstance(file, Path)), start)
    scope = replace(scope, folder=folder, root=folder)
    if not named_env_files and not (is_search and folder == start):
        scope = _with_dotenv(scope, folder)

    texts = [
        decoded(file.name, file.text.encode(errors="surrogatepass")) if isinstance(file, Text) else scope.read(file)
        for file in files
    ]
    documents = [document for text in texts for document in parse(text, scope)]
    if not any(document.value.keys() - {"version"} for document in documents):
        raise texts[0].error("it is empty; add `services:`, with a service below it")
    name = _name(name, documents, scope)
    scope = replace(scope, variables={**scope.variables, "COMPOSE_PROJECT_NAME": name})
    whole = DOCUMENT.finish(merged(documents, scope))
    kept = {key: item for key, item in whole.value.items() if key not in ("name", "version", "models")}
    whole = whole.holding({"name": whole.at("name").holding(name), **kept})
    resolve(whole, scope, profiles or _split(scope, "COMPOSE_PROFILES"), services)
    return Project(name, folder, whole.plain(), scope.variables, list(scope.warnings), whole)
