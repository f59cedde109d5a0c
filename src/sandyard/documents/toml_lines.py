"""Where each value stands in a TOML text that is valid. Its parser keeps no positions."""

import re
import tomllib
from collections.abc import Iterator
from itertools import takewhile

from sandyard.documents.values import Location

_STRING = r'"""(?:[^\\]|\\.)*?"{3,5}' r"|\'\'\'.*?'{3,5}" r'|"(?:[^"\\]|\\.)*"' r"|'[^']*'"
_TOKEN = re.compile(rf"""{_STRING}|#[^\n]*|[\[\]{{}},=\n]|[^\s"'#\[\]{{}},=]+(?: \d\d:[^\s,\]}}#]*)?""", re.S)


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    line = 1
    for token in _TOKEN.findall(text):
        if token[0] not in "#\n":
            yield token, line
        line += token.count("\n")


class _Scanner:
    def __init__(self, text: str) -> None:
        self.lines: dict[Location, int] = {}
        self._tokens = _tokens(text)
        self._latest: dict[Location, int] = {}  # of each array of tables

    def _until(self, end: str) -> Iterator[tuple[str, int]]:
        return (each for each in takewhile(lambda each: each[0] != end, self._tokens) if each[0] != ",")

    def _key(self, at: Location, first: str, end: str, line: int) -> Location:
        nested: object = tomllib.loads(first + "".join(token for token, _ in self._until(end)) + "=0")
        while isinstance(nested, dict):
            [(key, nested)] = nested.items()
            at = (*at, self._latest[at], key) if at in self._latest else (*at, key)
            self.lines.setdefault(at, line)
        return at

    def _pair(self, at: Location, first: str, line: int) -> None:
        self._value(self._key(at, first, "=", line), next(self._tokens)[0])

    def _value(self, at: Location, first: str) -> None:
        for index, (token, line) in enumerate(self._until("]")) if first == "[" else ():
            self.lines[*at, index] = line
            self._value((*at, index), token)
        for token, line in self._until("}") if first == "{" else ():
            self._pair(at, token, line)

    def scan(self) -> None:
        table: Location = ()
        for token, line in self._tokens:
            if token != "[":
                self._pair(table, token, line)
            elif (first := next(self._tokens)[0]) != "[":
                table = self._key((), first, "]", line)
            else:
                array, _ = self._key((), "", "]", line), next(self._tokens)
                self._latest[array] = self._latest.get(array, -1) + 1
                self.lines[table := (*array, self._latest[array])] = line


def lines_in_toml(text: str) -> dict[Location, int]:
    scanner = _Scanner(text)
    scanner.scan()
    return scanner.lines
