"""A Dockerfile's own quoting and variables. The parser has neither `${NAME:-DEFAULT}` nor words split after it."""

import re
from collections.abc import Mapping

_NAME = re.compile(r"[0-9]+|\w+")
_MAX_WORD_SIZE = 1 << 20


class Allowance:
    """How much of something one Dockerfile may ask for in all. A few bytes of it can stand for a great deal of work."""

    def __init__(self, maximum: int, things: str) -> None:
        self._maximum, self._left, self._things = maximum, maximum, things

    def spend(self, amount: int) -> None:
        """Take `amount` from the allowance before the work is done, or raise `ValueError`."""
        self._left -= amount
        if self._left < 0:
            raise ValueError(f"the Dockerfile comes to more than the limit of {self._maximum:,} {self._things}")


def split(text: str, escape: str) -> list[str]:
    """Split at the spaces outside quotes. The words keep their quotes."""
    escaped = re.escape(escape)
    return re.findall(rf"""(?:{escaped}.|"(?:{escaped}.|[^"])*+"|'[^']*'|\S)+""", text)


class _Reader:
    def __init__(self, text: str, variables: Mapping[str, str], escape: str, characters: Allowance) -> None:
        self._text, self._variables, self._escape, self._at = text, variables, escape, 0
        self._characters = characters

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
            name = self._name()
            return self._variables.get(name, "") if name else "$"
        self._take()
        name, how = self._name(), self._take()
        value = self._variables.get(name)
        if how == ":":
            how = self._take()
            value = value or None
        elif name and how == "}":
            return value or ""
        if not name or how not in ("-", "+", "?"):
            raise ValueError("only ${NAME}, and its forms with :-, :+ and :?, are supported")
        word = self.until("}")
        if how == "?" and value is None:
            raise ValueError(f"{name[:80]}: {word[:200] or 'it must be set'}")
        if how == "+":
            return "" if value is None else word
        return word if value is None else value

    def until(self, end: str) -> str:
        made, size = list[str](), 0
        while (each := self._take()) != end:
            if not each:
                raise ValueError(f"a closing {end} is missing")
            if end == "'":
                pass
            elif each == "$":
                each = self._variable()
                self._characters.spend(len(each))
            elif each == self._escape and (end != '"' or self._peek() in ('"', "$", self._escape)):
                each = self._take() if self._peek() else ""
            elif each in "'\"" and end != '"':
                each = self.until(each)
            made.append(each)
            if (size := size + len(each)) > _MAX_WORD_SIZE:
                raise ValueError("a word is longer than 1 MiB")
        return "".join(made)


def expand(text: str, variables: Mapping[str, str], escape: str, characters: Allowance) -> str:
    """Remove quotes and substitute variables, charging their values to `characters`, or raise `ValueError`."""
    try:
        return _Reader(text, variables, escape, characters).until("")
    except RecursionError:
        raise ValueError("its variables are nested too deeply") from None
