"""Finds the pipelines in a script for a POSIX shell or for bash. It reads no more of the syntax than that takes."""

import re
from dataclasses import dataclass

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+(?:#[^\n]*)?")
_KEYWORD = re.compile(r"(?:[a-z]+|[!{}]|\[\[|]])(?![^\s;&|()<>])")
_PLAIN = re.compile(r"""[^ \t\n;&|()<>\\'"`$]+""")
_REDIRECTION = re.compile(r"(?:[0-9]+|\{\w+})?(<<<|<<-?|[<>]&|<>|>[>|]|[<>](?!\())|&>>?")
_PIPE = re.compile(r"\|(?!\|)&?")
_SEPARATOR = re.compile(r"&&|\|\||&|;(?![;&])")
_BACKGROUND = re.compile(r"&(?![&>])")
_END_OF_CASE = re.compile(r";;&?|;&")
_EMPTY_BRACKETS = re.compile(r"\([ \t]*\)")
_SINGLE_QUOTED = re.compile(r"'[^']*+'|\$'(?:[^'\\]|\\.)*+'", re.DOTALL)
_BACKTICKS = re.compile(r"`(?:[^`\\]|\\.)*+`", re.DOTALL)
_LINE = re.compile(r"[^\n]*\n?")

_CLOSERS = {"{": "}", "if": "fi", "while": "done", "until": "done", "for": "done", "select": "done"}


class ShellSyntaxError(ValueError):
    pass


@dataclass(frozen=True)
class Pipeline:
    """A pipeline in a script. `parts` holds the start and end offsets of each of its commands."""

    parts: list[tuple[int, int]]
    negated: bool
    in_background: bool


class _Scanner:
    def __init__(self, text: str) -> None:
        self._text, self._at, self._stop = text, 0, len(text)
        self._here_documents: list[tuple[str, str]] = []  # those that begin on the next line, with what is stripped
        self.pipelines: list[Pipeline] = []

    def _sees(self, *starts: str) -> bool:
        return self._text.startswith(starts, self._at, self._stop)

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at, self._stop)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _accept(self, text: str) -> bool:
        if found := self._sees(text):
            self._at += len(text)
        return found

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            raise ShellSyntaxError(f"{text} is missing")

    def _keyword(self) -> str:
        """Skip blanks, and return the next word if it could be a reserved one."""
        self._take(_BLANKS)
        found = _KEYWORD.match(self._text, self._at, self._stop)
        return found[0] if found else ""

    def _accept_keyword(self, *words: str) -> str:
        keyword = self._keyword()
        return keyword if keyword in words and self._accept(keyword) else ""

    def _skip_lines(self) -> None:
        self._take(_BLANKS)
        while self._accept("\n"):
            for delimiter, indent in self._here_documents:
                while (line := self._take(_LINE)) and line.removesuffix("\n").lstrip(indent) != delimiter:
                    pass
            self._here_documents = []
            self._take(_BLANKS)

    def _until(self, closer: str, *, quoted: bool = False) -> None:
        """Skip text that holds no command of its own, as in quotes or in arithmetic."""
        while not self._sees(closer) and self._at < self._stop:
            if closer == ")" and self._accept("("):
                self._until(")")
            elif not self._quotation(quoted=quoted):
                self._at += 1
        self._expect(closer)

    def _quotation(self, *, quoted: bool = False) -> bool:
        """Skip one escape, quotation or substitution, if one starts here."""
        if self._sees("\\", "$$"):
            self._at = min(self._at + 2, self._stop)
        elif self._accept('"'):
            self._until('"', quoted=True)
        elif self._accept("${"):
            self._until("}", quoted=quoted)
        elif self._sees("$(("):
            self._at += 2
            self._until(")", quoted=quoted)
        elif self._accept("$("):
            self._commands(")")
        elif inner := self._take(_BACKTICKS):
            if "\\" not in inner:  # with one, what runs is not what is written
                end, stop = self._at, self._stop
                self._at, self._stop = end - len(inner) + 1, end - 1
                self.script()
                self._at, self._stop = end, stop
        elif self._sees("`") or (not quoted and self._sees("'", "$'")):
            if not self._take(_SINGLE_QUOTED):
                raise ShellSyntaxError("a quotation is not closed")
        else:
            return False
        return True

    def _word(self) -> str:
        self._take(_BLANKS)
        start = self._at
        while True:
            if self._accept("<(") or self._accept(">("):
                self._commands(")")
            elif self._at > start and self._text[self._at - 1] in "=?*+@!" and self._accept("("):  # an array or a glob
                self._until(")")
            elif not (self._take(_PLAIN) or self._quotation() or self._accept("$")):
                return self._text[start : self._at]

    def _redirection(self) -> bool:
        self._take(_BLANKS)
        if not (operator := self._take(_REDIRECTION)):
            return False
        target = self._word()
        if re.search(r"(?<!<)<<-?$", operator):
            self._here_documents.append((re.sub(r"""["'\\]""", "", target), "\t" if operator.endswith("-") else ""))
        return True

    def _case(self) -> None:
        self._word()
        self._skip_lines()
        self._expect("in")
        self._skip_lines()
        while not self._accept_keyword("esac"):
            self._accept("(")
            while self._word() or self._take(_PIPE):
                pass
            self._expect(")")
            self._commands()
            self._take(_END_OF_CASE)
            self._skip_lines()

    def _test(self) -> None:
        while self._keyword() != "]]" and self._at < self._stop:
            if not self._word():
                self._at += 1
        self._expect("]]")

    def _compound(self) -> bool:
        keyword = self._accept_keyword("case", "[[", *_CLOSERS)
        if keyword == "case":
            self._case()
        elif keyword == "[[":
            self._test()
        elif keyword:
            if keyword in ("for", "select"):
                self._word()
            self._commands(_CLOSERS[keyword])
        elif self._sees("(("):
            self._at += 1
            self._until(")")
        elif self._accept("("):
            self._commands(")")
        else:
            return False
        return True

    def _command(self) -> tuple[int, int]:
        self._skip_lines()
        start = self._at
        if self._accept_keyword("time", "function") == "function":
            self._word()
            self._take(_BLANKS)
            self._take(_EMPTY_BRACKETS)
            self._skip_lines()
        is_compound, end = self._compound(), self._at
        while self._redirection() or (not is_compound and self._word()):
            end = self._at
        if self._take(_EMPTY_BRACKETS):  # it defines a function
            end = self._command()[1]
        if end == start:
            raise ShellSyntaxError("a command is missing")
        return start, end

    def _pipeline(self) -> None:
        negated = bool(self._accept_keyword("!"))
        parts = [self._command()]
        while self._take(_PIPE):
            parts.append(self._command())
        if len(parts) > 1:
            self.pipelines.append(Pipeline(parts, negated, bool(_BACKGROUND.match(self._text, self._at))))

    def _commands(self, closer: str = "") -> None:
        """Read commands up to whatever closes the list, and then the `closer` that must be there."""
        while True:
            self._skip_lines()
            keyword = self._keyword()
            if self._at == self._stop or self._sees(")", ";;", ";&") or keyword in ("}", "fi", "done", "esac"):
                break
            if not (self._accept_keyword("then", "elif", "else", "do") or self._take(_SEPARATOR)):
                self._pipeline()
        self._expect(closer)

    def script(self) -> None:
        self._commands()
        if self._at < self._stop:
            raise ShellSyntaxError("it closes what was never opened")


def pipelines_in(script: str) -> list[Pipeline]:
    """Return a script's pipelines, the inner ones first, or raise `ShellSyntaxError`."""
    scanner = _Scanner(script)
    try:
        scanner.script()
    except RecursionError:
        raise ShellSyntaxError("it is nested too deeply") from None
    return scanner.pipelines
