"""A Dockerfile's own quoting and variables. The parser has neither `${NAME:-DEFAULT}` nor words split after it."""

import re
from collections.abc import Mapping

_NAME = re.compile(r"[0-9]+|\w+")
_MOST = 1 << 20


def split(text: str, escape: str) -> list[str]:
    """At the spaces outside quotes. The words keep their quotes."""
    mark = re.escape(escape)
    return re.findall(rf"""(?:{mark}.|"(?:{mark}.|[^"])*+"|'[^']*'|\S)+""", text)


class _Reader:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str) -> None:
        self._text, self._variables, self._escape, self._at = text, variables, escape, 0

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _peek(self) -> str:
        return self._text[self._at : self._at + 1]

    def _name(self) -> str:
        found = _NAME.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _variable(self) -> str:
        if self._peek() != "{":
            return self._variables.get(name, "") if (name := self._name()) else "$"
        self._take()
        name, how = self._name(), self._take()
        value = self._variables.get(name)
        if how == ":":
            how, value = self._take(), value or None
        elif name and how == "}":
            return value or ""
        if not name or how not in ("-", "+", "?"):
            raise ValueError("only ${NAME}, and its forms with :-, :+ and :?, are supported")
        word = self.until("}")
        if how == "?" and value is None:
            raise ValueError(f"{name}: {word or 'it must be set'}")
        return (word if value is not None else "") if how == "+" else word if value is None else value

    def until(self, end: str) -> str:
        made, size = list[str](), 0
        while (each := self._take()) != end:
            if not each:
                raise ValueError(f"a closing {end} is missing")
            if end == "'":
                pass
            elif each == "$":
                each = self._variable()
            elif each == self._escape and (end != '"' or self._peek() in ('"', "$", self._escape)):
                each = self._take() if self._peek() else ""
            elif each in "'\"" and end != '"':
                each = self.until(each)
            made.append(each)
            if (size := size + len(each)) > _MOST:
                raise ValueError("a word is longer than 1 MiB")
        return "".join(made)


def expand(text: str, variables: Mapping[str, str], escape: str) -> str:
    """Raises `ValueError`."""
    try:
        return _Reader(text, variables, escape).until("")
    except RecursionError:
        raise ValueError("its variables are nested too deeply") from None
