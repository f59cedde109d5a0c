"""Reads a Dockerfile into stages, and refuses all that its text alone shows to be wrong.

`e2b_dockerfile_utils`, a port of BuildKit's parser, finds the instructions, flags and here-documents.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import e2b_dockerfile_utils as parser
from pydantic import JsonValue

from sandyard.model.base import printable, suggest
from sandyard.model.errors import ErrorCode, SandyardError, invalid

MAX_INSTRUCTIONS = 1000
MAX_STAGES = 128
MAX_FLAGS = 256  # of one instruction

_COPY_FLAGS = {"chown", "chmod", "link", "exclude"}
_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network", "security"},
    "COPY": {*_COPY_FLAGS, "from", "parents"},
    "ADD": {*_COPY_FLAGS, "checksum", "keep-git-dir", "unpack"},
    "HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
}
_SWITCHES, _REPEATABLE = {"link", "parents", "keep-git-dir", "unpack"}, {"mount", "exclude"}
_PLAIN = "ENV ARG WORKDIR USER SHELL LABEL MAINTAINER EXPOSE VOLUME CMD ENTRYPOINT STOPSIGNAL ONBUILD"
_KNOWN = {*_FLAGS, *_PLAIN.split()}

_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=(.+)", re.IGNORECASE)
_FRONTEND = re.compile(r"(\S+/)?dockerfile(-upstream)?([:@]\S+)?")
_CHECK_OPTION = re.compile(r"(skip|experimental) ?=.*|error ?= ?(true|false|[01tf])", re.IGNORECASE)

# The parser finds no here-document after ONBUILD, and takes the shift in `$((1 << N))` for one. Both are disguised
# while it reads. The disguises hold a NUL, which no Dockerfile may have.
_ONBUILD = re.compile(r"^([ \t]*+)(ONBUILD[ \t]++)(RUN|COPY|ADD)(?=[ \t])", re.IGNORECASE | re.MULTILINE)
_DISGUISED_ONBUILD = re.compile(r"(RUN|COPY|ADD) --\0([0-9a-f]+)", re.IGNORECASE)
_SHIFT, _DISGUISED_SHIFT = re.compile(r"(\$\(\([^()\n]{0,200}?)<<"), "\0shift"


@dataclass(frozen=True)
class Document:
    """A here-document. `raw` is as it was written, and `text` lacks the tabs that `<<-` removes."""

    name: str
    raw: str
    text: str
    expands: bool


@dataclass(frozen=True)
class Instruction:
    name: str
    line: int
    written: str = ""  # all of it but its here-documents, on one line
    args: list[str] = field(default_factory=list)  # for ENV and LABEL: a name, a value and what is between them
    is_json: bool = False
    flags: list[tuple[str, str]] = field(default_factory=list)
    documents: list[Document] = field(default_factory=list)
    escape: str = "\\"
    is_trigger: bool = False  # it is an ONBUILD step of the base, and `line` is that of the FROM

    def __str__(self) -> str:
        line = " ".join([self.name, *self.written.split()[1:]])
        return printable("ONBUILD " * self.is_trigger + without_logins(line[:4096])[:200])

    @property
    def text(self) -> str:
        return " ".join(self.args)

    @property
    def with_documents(self) -> str:
        """The lines that follow the instruction's own."""
        return "".join(f"\n{each.raw}{each.name}" for each in self.documents)

    def flag(self, name: str) -> str | None:
        return next(iter(self.all_flags(name)), None)

    def all_flags(self, name: str) -> list[str]:
        return [value for each, value in self.flags if each == name]

    @property
    def place(self) -> str:
        return f"Dockerfile line {self.line}, {self.name}" + " (an ONBUILD step of its base)" * self.is_trigger

    def error(self, problem: object, *, unsupported: bool = False) -> SandyardError:
        code = ErrorCode.UNSUPPORTED if unsupported else ErrorCode.INVALID_ARGUMENT
        details: dict[str, JsonValue] = {"line": self.line, "instruction": self.name}
        return SandyardError(code, "dockerfile", f"{self.place}: {problem}", details=details)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this instruction in any error that names none yet."""
        try:
            yield
        except SandyardError as error:
            if error.subtype == "sandbox_expired":
                error.message = "it ran out of time; give a longer --step-timeout"
            if "line" not in error.details:
                error.message = f"{self.place}: {error.message}"
                error.details |= {"line": self.line, "instruction": self.name}
            raise
        except (ValueError, EOFError) as error:
            raise self.error(error) from None


@dataclass
class Stage:
    start: Instruction
    base: str
    name: str | None
    steps: list[Instruction] = field(default_factory=list)


def without_logins(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def truth(name: str, text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError(f"{name} takes true or false, not {text[:40]!r}")
    return text.lower() in ("true", "t", "1")


def document_name(word: str) -> str | None:
    """Return the name of the here-document that a word such as `<<EOF` begins, if it begins one."""
    found = parser.parse_heredoc(word) if "<<" in word else None
    return found.name if found else None


def _disguised(text: str) -> str:
    text = _ONBUILD.sub(lambda found: f"{found[1]}{found[3]} --\0{found[2].encode().hex()}", text)
    return _SHIFT.sub(lambda found: found[1] + _DISGUISED_SHIFT, text)


def _undisguised(text: str) -> str:
    text = text.replace(_DISGUISED_SHIFT, "<<")
    return _DISGUISED_ONBUILD.sub(lambda found: bytes.fromhex(found[2]).decode() + found[1], text)


def _checked_flags(step: Instruction, words: list[str]) -> list[tuple[str, str]]:
    known, flags = _FLAGS.get(step.name, set()), list[tuple[str, str]]()
    for name, has_value, value in (_undisguised(word)[2:].partition("=") for word in words):
        if name not in known:
            advice = suggest(name[:40], known) if known else "it takes no flags"
            raise step.error(f"--{name[:40]} is not supported; {advice}", unsupported=True)
        if not has_value and name not in _SWITCHES:
            raise step.error(f"--{name} needs a value, as in --{name}=VALUE")
        if name not in _REPEATABLE and name in dict(flags):
            raise step.error(f"--{name} is given twice")
        if len(flags) == MAX_FLAGS:
            raise step.error(f"it has more than the limit of {MAX_FLAGS} flags")
        flags.append((name, value if has_value else "true"))
    return flags


def _instruction(found: parser.DockerfileInstruction, escape: str, *, may_defer: bool) -> Instruction:
    written = _undisguised(found.original).strip()
    documents = []
    for each in found.heredocs:
        raw = _undisguised(each.content)
        text = parser.chomp_heredoc_content(raw) if each.chomp else raw
        documents.append(Document(_undisguised(each.name), raw, text, each.expand))
    name = "ONBUILD" if written[:7].upper() == "ONBUILD" else found.name
    step = Instruction(name, found.start_line, written, documents=documents, escape=escape)
    if name == "ONBUILD":
        expression = written[len(name) :].lstrip() + step.with_documents
        if not may_defer:
            raise step.error("ONBUILD cannot follow ONBUILD")
        trigger(expression, step)
        return replace(step, args=[expression])
    flags = _checked_flags(step, found.flags)
    if not (found.args or found.json):
        raise step.error("it needs an argument")
    return replace(step, args=[*map(_undisguised, found.args)], is_json=found.json, flags=flags)


def _syntax_error(error: parser.DockerfileSyntaxError, text: str) -> SandyardError:
    line = error.line or 1
    name = "".join(text.split("\n")[line - 1].split()[:1])[:40].upper()
    step, problem = Instruction(printable(name), line), str(error).partition(": ")[2][:200]
    if problem.startswith("unknown instruction"):
        return step.error(f"this is not supported; {suggest(name, map(str.lower, _KNOWN))}", unsupported=True)
    if problem == "unterminated heredoc":
        problem = "its here-document has no end; add a line that holds only the word after <<"
    elif "two arguments" in problem or "name=value" in problem:
        problem = "write NAME=VALUE, with quotes around a value that has spaces"
    return step.error(problem)


def _check_directives(text: str) -> str:
    """Check the parser directives. Return the text with their spaces squeezed, since many are slow to parse."""
    lines = text.split("\n", 4)
    for index, line in enumerate(lines[:4]):
        if not line.lstrip().startswith("#"):
            break
        lines[index] = " ".join(line.split())
        if not (found := _DIRECTIVE.fullmatch(lines[index])):
            break
        name, value = found[1].lower(), found[2].strip()
        directive = Instruction(name, index + 1)
        if name == "syntax" and not _FRONTEND.fullmatch(value.split()[0]):
            problem = f"only docker/dockerfile is supported, not {value[:80]!r}; remove the line if it does not matter"
            raise directive.error(problem, unsupported=True)
        if name == "check" and not all(_CHECK_OPTION.fullmatch(each.strip()) for each in value.split(";")):
            raise directive.error("write skip=RULES, experimental=RULES or error=true, with ; between them")
    return "\n".join(lines)


def _instructions(text: str, *, may_defer: bool = True) -> list[Instruction]:
    if "\0" in text:
        raise invalid("the Dockerfile holds a NUL byte; save it as UTF-8", "dockerfile")
    text = _check_directives(text.lstrip("\ufeff").replace("\r\n", "\n"))
    try:
        tree = parser.parse_dockerfile_ast(_disguised(text))
    except parser.DockerfileSyntaxError as error:
        raise _syntax_error(error, text) from None
    except RecursionError:
        raise invalid("the Dockerfile's brackets or variables are nested too deeply", "dockerfile") from None
    if len(tree.instructions) > MAX_INSTRUCTIONS:
        raise invalid(f"the Dockerfile has more than {MAX_INSTRUCTIONS:,} instructions", "dockerfile")
    return [_instruction(each, tree.escape_token, may_defer=may_defer) for each in tree.instructions]


def trigger(expression: str, at: Instruction) -> Instruction:
    """Read what follows an ONBUILD. Its errors are those of `at`."""
    try:
        found = _instructions(expression, may_defer=False)
    except SandyardError as error:
        problem = error.message.removeprefix("Dockerfile line 1, ")
        raise at.error(problem, unsupported=error.code == ErrorCode.UNSUPPORTED) from None
    if len(found) != 1 or found[0].name in ("FROM", "MAINTAINER"):
        raise at.error("ONBUILD takes one instruction, which cannot be FROM or MAINTAINER")
    return replace(found[0], line=at.line, is_trigger=True)


def read(text: str) -> tuple[list[Instruction], list[Stage]]:
    """Return the ARGs before the first FROM, and the stages."""
    first: list[Instruction] = []
    stages: list[Stage] = []
    for each in _instructions(text):
        if each.name == "FROM":
            if not (found := re.fullmatch(r"(\S+)(?: AS ([a-z][a-z0-9_.-]*))?", each.text, re.IGNORECASE)):
                raise each.error("write FROM IMAGE, or FROM IMAGE AS NAME")
            if len(stages) == MAX_STAGES:
                raise each.error(f"there are more than the limit of {MAX_STAGES} stages")
            stages.append(Stage(each, found[1], found[2] and found[2].lower()))
        elif stages or each.name == "ARG":
            (stages[-1].steps if stages else first).append(each)
        else:
            raise each.error("only ARG can come before the first FROM")
    if not stages:
        raise invalid("the Dockerfile has no FROM", "dockerfile")
    return first, stages
