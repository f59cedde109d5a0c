"""A Dockerfile's own quoting and variables. The parser's lexer leaves variables as they are, so it does not serve."""

import re
from collections.abc import Mapping

from sandyard.server.node.builds import wildcards

_NAME = re.compile(r"[0-9]+|[-@*#?$!]|\w+")
_MAX_WORD_SIZE = 1 << 20
_MAX_PATTERN = 1024


class Allowance:
    """How much of something one Dockerfile may ask for in all. A few bytes of it can stand for a great deal of work."""

    def __init__(self, maximum: int, things: str) -> None:
        self._maximum, self._left, self._things = maximum, maximum, things

    def spend(self, amount: int) -> None:
        """Take `amount` from the allowance before the work is done, or raise `ValueError`."""
        self._left -= amount
        if self._left < 0:
            raise ValueError(f"the Dockerfile comes to more than the limit of {self._maximum:,} {self._things}")


class _Reader:
    def __init__(
        self, text: str, variables: Mapping[str, str], escape: str, characters: Allowance, quotes: str
    ) -> None:
        self._text, self._variables, self._escape, self._at = text, variables, escape, 0
        self._characters, self._quotes = characters, quotes

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _peek(self) -> str:
        return self._text[self._at : self._at + 1]

    def _skip(self, character: str) -> bool:
        is_next = self._peek() == character
        self._at += is_next
        return is_next

    def _name(self) -> str:
        found = _NAME.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _pattern(self, value: str, ends: str) -> str:
        if len(pattern := self.until(ends, is_pattern=True)) > _MAX_PATTERN:
            raise ValueError(f"a pattern is longer than the limit of {_MAX_PATTERN:,} characters")
        self._characters.spend(len(value) * (1 + len(pattern) // 8) + 16 * len(pattern))  # for the search
        return pattern

    def _replaced(self, value: str) -> str:
        every = self._skip("/")
        pattern = self._pattern(value, "/}")
        replacement = self.until("}") if self._text[self._at - 1] == "/" else ""
        pieces = wildcards.around(value, pattern, every=every)
        self._characters.spend(len(replacement) * (len(pieces) - 1))
        return replacement.join(pieces)

    def _variable(self) -> str:
        if not self._skip("{"):
            name = self._name()
            return self._variables.get(name, "") if name else "$"
        name, how = self._name(), self._take()
        value = self._variables.get(name)
        if name and how == "}":
            return value or ""
        if name and how == "/":
            return self._replaced(value or "")
        if name and how in ("#", "%"):
            longest = self._skip(how)
            return wildcards.cut(value or "", self._pattern(value or "", "}"), from_end=how == "%", longest=longest)
        if how == ":":
            how = self._take()
            value = value or None
        if not name or how not in ("-", "+", "?"):
            raise ValueError("only ${NAME}, and its forms with :-, :+, :?, -, +, ?, #, %, and /, are supported")
        word = self.until("}")
        if how == "?" and value is None:
            raise ValueError(f"{name[:80]}: {word[:200] or 'it must be set; give it with --build-arg'}")
        if how == "+":
            return "" if value is None else word
        return word if value is None else value

    def until(self, ends: str, *, is_pattern: bool = False) -> str:
        """Read up to one of the characters in `ends`, or with none to the end of the text."""
        made, size = list[str](), 0
        while (each := self._take()) and each not in ends:
            if ends == "'":
                pass
            elif each == "$":
                each = self._variable()
                self._characters.spend(len(each))
            elif each == self._escape and (ends != '"' or self._peek() in ('"', "$", self._escape)):
                each = ("\\" if is_pattern else "") + self._take()
            elif each in self._quotes and ends != '"':
                each = self.until(each)
            made.append(each)
            if (size := size + len(each)) > _MAX_WORD_SIZE:
                raise ValueError("a word is longer than 1 MiB")
        if ends and not each:
            raise ValueError(f"a closing {ends[-1]} is missing")
        return "".join(made)


def expand(text: str, variables: Mapping[str, str], escape: str, characters: Allowance, quotes: str = "'\"") -> str:
    """Remove `quotes` and substitute variables, charging their values to `characters`, or raise `ValueError`."""
    try:
        return _Reader(text, variables, escape, characters, quotes).until("")
    except RecursionError:
        raise ValueError("its variables are nested too deeply") from None
