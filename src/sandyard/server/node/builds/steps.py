"""Turns the instructions that write files into steps, with every variable filled in. All of it raises `ValueError`."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from sandyard.model import patterns
from sandyard.model.errors import SandyardError
from sandyard.model.process import Command
from sandyard.model.validation import check_path, parse
from sandyard.server.node.builds import modes, mounts, remotes
from sandyard.server.node.builds.dockerfile import Instruction, document_name, truth
from sandyard.server.node.builds.mounts import Mount
from sandyard.server.node.builds.remotes import Remote
from sandyard.server.node.builds.settings import Settings

MAX_MOUNTS = 64
SCRIPT = "/.dockerfile-run/script"  # where a here-document that starts with #! is put

_PROXIES = "http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"
_NO_AGENT = "/run/buildkit/ssh_agent.0"  # where BuildKit says that the agent is, also when there is none


@dataclass(frozen=True)
class Run:
    command: Command
    user: str
    mounts: list[Mount]
    script: str | None
    has_network: bool


@dataclass(frozen=True)
class Inline:
    """A file that a here-document gives."""

    name: str
    text: str


@dataclass(frozen=True)
class Copy:
    """A COPY or an ADD. With no `sources` it is a WORKDIR, and only makes its folder."""

    destination: str  # absolute; a slash at its end makes it a folder
    owner: str | None = None
    sources: list[str | Inline | Remote] = field(default_factory=list)  # a string is a path, with wildcards
    origin: str | None = None  # the stage or the image that `--from` names
    mode: str | None = None
    excluded: list[str] = field(default_factory=list)
    keeps_parents: bool = False
    unpacks_local: bool = False
    unpacks_downloads: bool = False


Step = Run | Copy


def proxy_variables(build_args: Mapping[str, str]) -> dict[str, str]:
    """Return the arguments that every RUN gets with no ARG, each in both cases."""
    given = {name.lower(): value for name, value in sorted(build_args.items()) if value and name.lower() in _PROXIES}
    return {spelled: value for name, value in given.items() for spelled in (name, name.upper())}


def _script(step: Instruction) -> tuple[str, str | None]:
    """Return the text for the shell, and what must be in the file `SCRIPT`."""
    if not (step.documents and step.text.lstrip("0123456789").startswith("<<") and document_name(step.text)):
        return step.text + step.with_documents, None
    text = step.documents[0].text
    return (SCRIPT, text) if text.startswith("#!") else (text, None)


def run_of(step: Instruction, settings: Settings) -> Run:
    if (network := step.flag("network") or "default") not in ("default", "none", "host"):
        raise ValueError(f"--network takes default, none or host, not {network[:40]!r}")
    if (step.flag("security") or "sandbox") != "sandbox":
        raise step.error("a step always runs in a sandbox; leave --security out", unsupported=True)
    if len(stated := step.all_flags("mount")) > MAX_MOUNTS:
        raise ValueError(f"it has more than the limit of {MAX_MOUNTS} mounts")
    found = [mounts.read(each, settings.workdir, partial(settings.expand, step)) for each in stated]
    variables = settings.variables
    for agent in (mount for mount in found if mount.kind == "ssh"):
        if agent.is_required:
            problem = "it requires an SSH agent, and a build has none; give it a key with --mount=type=secret"
            raise step.error(problem, unsupported=True)
        variables.setdefault("SSH_AUTH_SOCK", agent.target or _NO_AGENT)
    text, script = _script(step)
    argv = step.args if step.is_json else [*settings.shell, text]
    try:
        command = parse(Command, {"command": argv, "env": variables, "cwd": settings.workdir})
    except SandyardError as error:
        raise ValueError(error.message) from None
    kept = [mount for mount in found if mount.kind == "secret" or (mount.target and mount.kind != "ssh")]
    return Run(command, settings.user, kept, script, network != "none")


def _inline(step: Instruction, settings: Settings, name: str) -> Inline:
    document = next((each for each in reversed(step.documents) if each.name == name), None)
    if not document or posixpath.basename(name) in ("", ".", ".."):
        raise ValueError(f"write a here-document as <<NAME, with no space, and a file's name for {name[:80]!r}")
    return Inline(posixpath.basename(name), settings.expand_document(document))


def _sources(step: Instruction, settings: Settings, words: list[str]) -> list[str | Inline | Remote]:
    checksum = settings.expand(step, step.flag("checksum") or "")
    keeps_git_folder = truth("--keep-git-dir", step.flag("keep-git-dir") or "false")
    sources: list[str | Inline | Remote] = []
    for written, word in zip(step.args, words, strict=False):
        if step.documents and (name := document_name(written)):
            sources.append(_inline(step, settings, name))
        elif not remotes.is_remote(word):
            sources.append(check_path(word or "."))
        elif step.name == "ADD":
            sources.append(remotes.read(word, checksum, keeps_git_folder=keeps_git_folder))
        else:
            raise ValueError("it takes only local files; use ADD for a URL or a git repository")
    if checksum and not (len(sources) == 1 and isinstance(sources[0], Remote)):
        raise ValueError("--checksum needs exactly one source, which is a URL or a git repository")
    if len(step.documents) > sum(isinstance(each, Inline) for each in sources):
        raise ValueError("write a here-document as <<NAME, with no space, and before the destination")
    return sources


def copy_of(step: Instruction, settings: Settings) -> Copy:
    def value(flag: str) -> str | None:
        return settings.expand(step, step.flag(flag) or "") or None

    words = settings.words(step)
    if len(words) < 2 or not words[-1]:
        raise ValueError("write one or more sources, and then the destination")
    destination = check_path(words.pop())
    if posixpath.basename(destination) == ".":
        destination += "/"
    truth("--link", step.flag("link") or "false")  # it changes how BuildKit caches the layer, and not its files
    excluded = [settings.expand(step, each) for each in step.all_flags("exclude")]
    patterns.docker_rules("\n".join(excluded))
    mode, unpack = value("chmod"), step.flag("unpack")
    return Copy(
        posixpath.join(settings.workdir, destination),
        value("chown"),
        _sources(step, settings, words),
        value("from"),
        mode and modes.check(mode),
        excluded,
        truth("--parents", step.flag("parents") or "false"),
        truth("--unpack", unpack) if unpack else step.name == "ADD",
        truth("--unpack", unpack or "false"),
    )


def step_of(step: Instruction, settings: Settings) -> Step | None:
    """Apply an instruction to a stage's settings, and return what it does to the files, if anything."""
    if step.name == "RUN":
        return run_of(step, settings)
    if step.name in ("COPY", "ADD"):
        return copy_of(step, settings)
    settings.apply(step)
    return Copy(settings.workdir, settings.user) if step.name == "WORKDIR" else None
