"""Patterns that leave files out, as in .gitignore and in .dockerignore.

The usual translation of `*a*a*a` into a regular expression tries every way to share a name among the stars. Here each
star that another one follows takes the first match and keeps it, so the time grows only with the length of the path.
"""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sandyard.model.validation import raw, unraw

MAX_PATTERNS = 2000
MAX_PATTERN_LENGTH = 1024
MAX_WITHIN_NAMES = 2  # of `**`; the first match is not always the right one there

_STAR, _FOLDERS, _SLASH = "[^/]*", "(?:[^/]*+/)*?", "/"
_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "digit": "0-9",
    "lower": "a-z",
    "space": r" \t-\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_GIT_TOKEN = re.compile(r"(?<![^/])\*{2,}/|\*+|\[[!^]?+]?+(?:\[:[a-z]+:]|\\.|[^]/])*+]|\\.|.", re.DOTALL)
_DOCKER_TOKEN = re.compile(r"\*\*/?|\[(?:\\.|[^]])++]|\\.|.", re.DOTALL)


@dataclass(frozen=True)
class Rule:
    expression: re.Pattern[str]
    excludes: bool


def _one_of(members: str, negations: str) -> str:
    def member(found: re.Match[str]) -> str:
        if found[1] and found[1] not in _POSIX_CLASSES:
            raise re.error(f"{found[0]} is not known")
        return _POSIX_CLASSES[found[1]] if found[1] else re.escape(found[0][-1])

    opening = "(?!/)["
    if members[0] in negations:
        opening += "^"
        members = members[1:]
    return opening + re.sub(r"\[:([a-z]+):]|\\.|[^-]", member, members) + "]"


def _translate(token: str, negations: str) -> str:
    if token.startswith("[") and len(token) > 2:
        return _one_of(token[1:-1], negations)
    if token.startswith("*"):
        return _STAR
    return "[^/]" if token == "?" else re.escape(token[-1])


def _split(pieces: Iterable[str], separator: str) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    for piece in pieces:
        if piece == separator:
            groups.append([])
        else:
            groups[-1].append(piece)
    return groups


def _name(pieces: list[str]) -> str:
    first, *rest = map("".join, _split(pieces, _STAR))
    return first + "".join(f"(?>{_STAR}?{each})" for each in rest[:-1]) + "".join(_STAR + each for each in rest[-1:])


def _path(pieces: list[str]) -> str:
    first, *rest = (_SLASH.join(map(_name, _split(each, _SLASH))) for each in _split(pieces, _FOLDERS))
    middle = [each for each in rest[:-1] if each]
    if sum(not each.endswith(_SLASH) for each in middle) >= MAX_WITHIN_NAMES:
        raise re.error(f"the limit is {MAX_WITHIN_NAMES} ** within names")
    kept = (f"(?>{_FOLDERS}{each})" if each.endswith(_SLASH) else _FOLDERS + each for each in middle)
    return first + "".join(kept) + "".join(_FOLDERS + each for each in rest[-1:])


def _git_rule(line: str) -> Rule:
    pattern = line.removeprefix("!")
    ending = "/" if pattern.endswith("/") else "/?"
    pattern = pattern.removesuffix("/")
    tokens = _GIT_TOKEN.findall(pattern.removeprefix("/") if "/" in pattern else f"**/{pattern}")
    if tokens[-1:] == ["\\"]:
        raise re.error("it ends with a backslash")
    if tokens[-2:] == ["/", "**"] or tokens == ["**"]:
        tokens[-1:] = "**/", "*"
    pieces = [_FOLDERS if each.startswith("**") and each.endswith("/") else _translate(each, "!^") for each in tokens]
    return Rule(re.compile(f"{_path(pieces)}(?<!/){ending}"), not line.startswith("!"))


def _docker_rule(line: str) -> Rule:
    """Compile a pattern that also matches everything below what it names."""
    pattern = posixpath.normpath("/" + line.removeprefix("!").strip().lstrip("/"))[1:]
    tokens = _DOCKER_TOKEN.findall(re.sub(r"^\*\*(?=[^*?[/]*$)|(?<!\\)\*\*$", "**/*", pattern))
    pieces = [_FOLDERS if each.startswith("**") else _translate(each, "^") for each in tokens]
    return Rule(re.compile(f"{_path(pieces)}(?:/.*)?", re.DOTALL), not line.startswith("!"))


def _rules(lines: Sequence[str], *, as_docker: bool) -> list[Rule]:
    if len(lines) > MAX_PATTERNS:
        raise ValueError(f"there are {len(lines):,} patterns; the limit is {MAX_PATTERNS:,}")
    rules = []
    for line in lines:
        try:
            if len(line) > MAX_PATTERN_LENGTH:
                raise re.error(f"the limit is {MAX_PATTERN_LENGTH:,} characters")
            composed = unicodedata.normalize("NFC", unraw(raw(line)))
            rules.append(_docker_rule(composed) if as_docker else _git_rule(composed))
        except re.error as error:
            raise ValueError(f"{line[:80]!r} is no pattern ({error.msg})") from None
    return rules


def _strip_end(line: str) -> str:
    """Remove trailing whitespace, but keep a space that a backslash escapes."""
    stripped = line.rstrip()
    return f"{stripped} " if stripped.endswith("\\") and line.endswith(" ") else stripped


def git_rules(lines: Iterable[str]) -> list[Rule]:
    """Compile .gitignore patterns, or raise `ValueError`. They expect a folder's path to end in a slash."""
    stripped = (_strip_end(line) for line in lines)
    return _rules([line for line in stripped if line and not line.startswith("#")], as_docker=False)


def docker_rules(text: str) -> list[Rule]:
    """Compile a .dockerignore, or raise `ValueError`. The rules expect paths with no trailing slash."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    return _rules(lines, as_docker=True)


def is_excluded(rules: Sequence[Rule], path: str) -> bool:
    """Apply the last rule that matches. A name is read as UTF-8 in any locale, with its accents in either form."""
    if not path.isascii():
        path = unicodedata.normalize("NFC", unraw(raw(path)))
    return next((rule.excludes for rule in reversed(rules) if rule.expression.fullmatch(path)), False)
