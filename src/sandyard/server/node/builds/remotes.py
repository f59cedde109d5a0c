"""Reads a source of an ADD that is a URL or a git repository. All of it raises `ValueError`."""

import hashlib
import posixpath
import re
from dataclasses import dataclass
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from sandyard.model.network import Target, parse_target
from sandyard.server.node.builds.dockerfile import truth, without_logins

_PORTS = {"http": 80, "https": 443, "git": 9418}
_MAX_URL = 8192
_GIT_OPTIONS = "ref branch tag subdir checksum commit keep-git-dir submodules fetch-by-commit".split()  # noqa: SIM905


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str | None  # as ALGORITHM:HEX

    @property
    def name(self) -> str:
        name = posixpath.basename(unquote(urlsplit(self.url).path).rstrip("/"))
        return "__unnamed__" if name in ("", ".", "..") or "\0" in name else name


@dataclass(frozen=True)
class Repository:
    url: str
    ref: str = ""  # a branch, a tag or a commit; empty for the default branch
    folder: str = ""
    checksum: str | None = None  # the start of the commit's ID
    keeps_git_folder: bool = False
    has_submodules: bool = True


Remote = Download | Repository


def shown(url: str) -> str:
    """Return a URL without the parts that may hold a login or a token."""
    return without_logins(url.partition("?")[0])[:200]


def target_of(url: str) -> Target:
    """Return the host and the port that a URL leads to."""
    if len(url) > _MAX_URL:
        raise ValueError(f"a URL is longer than the limit of {_MAX_URL:,} characters")
    if re.match(r"ssh://|[\w.-]+@[\w.-]+:", url):
        raise ValueError(f"{shown(url)} needs SSH, and a build has no SSH agent; use the repository's https:// address")
    try:
        parts = urlsplit(url)
        target = parse_target(f"{parts.hostname or ''}:{parts.port or _PORTS[parts.scheme]}")
    except (ValueError, KeyError):
        target = None
    if not target or target.name.startswith("*"):
        raise ValueError(f"{shown(url)!r} is no http, https or git URL with a host's name or IPv4 address")
    return target


def is_remote(source: str) -> bool:
    return bool(re.match(r"(https?|git|ssh)://|git@[\w.-]+:", source))


def _repository(parts: SplitResult, checksum: str | None, keeps_git_folder: bool) -> Repository:
    ref, _, folder = unquote(parts.fragment).partition(":")
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    for name in sorted(options.keys() - _GIT_OPTIONS):
        raise ValueError(f"a repository's URL takes no {name[:40]!r}; there are {', '.join(_GIT_OPTIONS)}")
    prefixes = {"ref": "", "branch": "refs/heads/", "tag": "refs/tags/"}
    refs = {ref, *(start + options[key].removeprefix(start) for key, start in prefixes.items() if key in options)}
    if len(refs - {""}) > 1 or not re.fullmatch(r"[^\0- \x7f]{0,255}", ref := max(refs)):
        raise ValueError("a repository's URL can name one branch, tag or commit, with no spaces")
    checksum = checksum or options.get("checksum") or options.get("commit")
    if checksum and not re.fullmatch("[0-9a-f]{1,40}", checksum):
        raise ValueError("a repository's checksum is a commit's ID in hex digits, or the start of one")
    return Repository(
        parts._replace(query="", fragment="").geturl(),
        ref,
        options.get("subdir", folder),
        checksum,
        keeps_git_folder or truth("keep-git-dir", options.get("keep-git-dir", "false") or "true"),
        truth("submodules", options.get("submodules") or "true"),
    )


def read(source: str, checksum: str | None, *, keeps_git_folder: bool) -> Remote:
    target_of(source)
    parts = urlsplit(source)
    if parts.scheme == "git" or parts.path.endswith(".git"):
        return _repository(parts, checksum, keeps_git_folder)
    found = re.fullmatch("(sha256|sha384|sha512):([0-9a-f]+)", checksum or "")
    if checksum and not (found and len(found[2]) == 2 * hashlib.new(found[1]).digest_size):
        raise ValueError("--checksum takes sha256: and 64 hex digits in lower case, or the like for sha384 or sha512")
    return Download(source, checksum or None)
