"""Reads a Dockerfile into stages, and refuses what is not supported before anything is built."""

import io
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import JsonValue

from sandyard.model.base import printable
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.server.node.builds import words

MAX_INSTRUCTIONS = 1000
MAX_STAGES = 128

_END = "\ue000"  # of private use
_FLAGS = {
    "FROM": {"platform"},
    "COPY": {"from", "chown", "chmod"},
    "ADD": {"chown", "chmod"},
    "HEALTHCHECK": {"interval", "timeout", "start-period", "start-interval", "retries"},
}
_FLAG = re.compile(r"--([^\s=]+)=?(\S*)\s*")
_PLAIN = "RUN ENV ARG WORKDIR USER SHELL LABEL MAINTAINER EXPOSE VOLUME CMD ENTRYPOINT STOPSIGNAL"
_KNOWN = {*_FLAGS, *_PLAIN.split()}


@dataclass(frozen=True)
class Instruction:
    name: str
    line: int
    text: str  # after its flags
    flags: dict[str, str]
    escape: str

    def __str__(self) -> str:
        flags = (f"--{name}={value}" for name, value in self.flags.items())
        return printable(" ".join([self.name, *flags, *self.text.split()])[:200])

    @property
    def listed(self) -> list[str] | None:
        """Its words, if it is in JSON form."""
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self.text), list) and all(isinstance(each, str) for each in found):
                return found
        return None

    def error(self, problem: object, *, unsupported: bool = False) -> SandyardError:
        code = ErrorCode.UNSUPPORTED if unsupported else ErrorCode.INVALID_ARGUMENT
        details: dict[str, JsonValue] = {"line": self.line, "instruction": self.name}
        message = f"Dockerfile line {self.line}, {self.name}: {problem}"
        return SandyardError(code, "dockerfile", message, details=details)


@dataclass
class Stage:
    start: Instruction
    base: str
    name: str | None
    steps: list[Instruction] = field(default_factory=list)


def _instruction(name: str, line: int, text: str, escape: str) -> Instruction:
    flags, start = {}, 0
    while name in (*_FLAGS, "RUN") and (flag := _FLAG.match(text, start)):
        flags[flag[1]], start = flag[2], flag.end()
    made = Instruction(name[:40], line, text[start:].strip(), flags, escape)
    if name not in _KNOWN:
        raise made.error(f"this is not supported; there are {', '.join(sorted(_KNOWN))}", unsupported=True)
    for unknown in flags.keys() - _FLAGS.get(name, set()):
        raise made.error(f"--{unknown[:40]} is not supported", unsupported=True)
    if not made.text or "\0" in text:
        raise made.error("it needs an argument, with no NUL byte")
    joined = re.sub(r"(?<=\s)<<(-?) +(?=[\"']?[A-Z]+\b(?! *\)))", r"<<\1", made.text)  # `<< EOF` becomes `<<EOF`
    parts = words.split(joined, escape) if made.listed is None else []
    if name in ("RUN", "COPY", "ADD") and any(re.fullmatch(r"\d*<<-?[\"']?[A-Za-z_]\w*[\"']?", each) for each in parts):
        raise made.error("a here-document is not supported; put its text into a file, and COPY that", unsupported=True)
    if name == "ADD" and any(re.match(r"\w+://|git@", each) for each in made.listed or parts):
        raise made.error("only local files are supported; fetch a URL in a RUN", unsupported=True)
    return made


def _instructions(text: str) -> list[Instruction]:
    from dockerfile_parse import DockerfileParser

    directive = re.match(r"(?:\s*#\s*syntax\s*=.*\n)?\s*#\s*escape\s*=\s*`\s*\n", text, re.IGNORECASE)
    escape = "`" if directive else "\\"
    lines = []
    continued = False
    for line in text.split("\n"):
        # Unlike Docker, the parser drops a lone word, stops at an empty line, and goes on after a doubled escape.
        if continued and not line.strip():
            line = "#"  # noqa: PLW2901
        elif not line.lstrip().startswith("#") and line.strip():
            line = line.rstrip() + _END if line.rstrip().endswith(2 * escape) else line  # noqa: PLW2901
            lone = not continued and len(line.split()) == 1
            continued = line.rstrip().endswith(escape)
            if lone:
                line = line.rstrip().removesuffix(escape) + " " + (escape if continued else "")  # noqa: PLW2901
        lines.append(line)
    source = io.BytesIO("\n".join([*lines, ""]).encode(errors="replace") + (b"\n" if continued else b""))
    found = [each for each in DockerfileParser(fileobj=source).structure if each["instruction"] != "COMMENT"]
    if len(found) > MAX_INSTRUCTIONS:
        raise invalid(f"the Dockerfile has more than {MAX_INSTRUCTIONS:,} instructions", "dockerfile")
    return [
        _instruction(each["instruction"], each["startline"] + 1, each["value"].removesuffix(_END), escape)
        for each in found
    ]


def read(text: str) -> tuple[list[Instruction], list[Stage]]:
    """Return the ARGs before the first FROM, and the stages."""
    first: list[Instruction] = []
    stages: list[Stage] = []
    for each in _instructions(text.removeprefix("\ufeff").replace("\r\n", "\n")):
        if each.name == "FROM":
            if not (found := re.fullmatch(r"(\S+)(?:\s+AS\s+([a-z][a-z0-9_.-]*))?", each.text, re.IGNORECASE)):
                raise each.error("write FROM IMAGE, or FROM IMAGE AS NAME")
            if (name := found[2] and found[2].lower()) and any(stage.name == name for stage in stages):
                raise each.error(f"there is already a stage {name}")
            if len(stages) == MAX_STAGES:
                raise each.error(f"there are more than the limit of {MAX_STAGES} stages")
            stages.append(Stage(each, found[1], name))
        elif stages or each.name == "ARG":
            (stages[-1].steps if stages else first).append(each)
        else:
            raise each.error("only ARG can come before the first FROM")
    if not stages:
        raise invalid("the Dockerfile has no FROM", "dockerfile")
    return first, stages
