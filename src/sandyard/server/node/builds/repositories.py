"""Fetches the git repository that an ADD names.

The host's git only reads the pack that has arrived. It has no network and no config, and checks nothing out.
"""

import asyncio
import os
import posixpath
import re
import shutil
import tarfile
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE
from urllib.parse import urlsplit

from sandyard.concurrency import in_thread
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.mounts import is_within
from sandyard.model.tree import MAX_ENTRIES
from sandyard.model.validation import MAX_PATH_BYTES
from sandyard.server.node.builds.dockerfile import without_logins
from sandyard.server.node.builds.downloads import Fetching
from sandyard.server.node.builds.git_wire import COMMIT_ID, Server
from sandyard.server.node.builds.remotes import Repository, target_of
from sandyard.server.node.builds.views import Node, View
from sandyard.server.node.builds.web import Headers, authorization, failure, is_same_site

MAX_REPOSITORIES = 256  # one and its submodules

_TIMEOUT = 1800  # for reading one pack
_MAX_SETTINGS = 1 << 20
_ENVIRONMENT = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_ALLOC_LIMIT": "1g",  # a few bytes of a pack can claim any size
    "LC_ALL": "C",
}


def program() -> str:
    if not (found := shutil.which("git")):
        message = "a git repository needs git on the server's host; install it there, or clone it in a RUN step"
        raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", message)
    return found


class _Clone:
    """A repository with one commit, in a folder that holds little but a link to its pack."""

    def __init__(self, url: str, folder: Path, pack: Path, commit: str) -> None:
        self._url, self._folder, self.commit = url, folder, commit
        for name in ("objects/pack", "objects/info", "refs/heads", "refs/tags", "info"):
            (folder / name).mkdir(parents=True)
        for name in ("HEAD", "shallow"):
            (folder / name).write_text(f"{commit}\n")
        (folder / "info/attributes").write_text("* -export-ignore -export-subst\n")  # as in a checkout
        self._pack = folder / f"objects/pack/pack-{commit}.pack"
        self._pack.symlink_to(pack)

    async def git(self, *words: str) -> AsyncGenerator[bytes]:
        environment = _ENVIRONMENT | {"GIT_DIR": str(self._folder)}
        with tempfile.TemporaryFile() as errors:
            process = await asyncio.create_subprocess_exec(
                program(), *words, stdin=DEVNULL, stdout=PIPE, stderr=errors, env=environment, cwd=self._folder
            )
            assert process.stdout
            try:
                while piece := await process.stdout.read(1 << 20):
                    yield piece
                await process.wait()
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.communicate()
            if process.returncode:
                said = os.pread(errors.fileno(), 200, 0).decode(errors="replace").strip()
                raise failure(self._url, f"git cannot read what its server sent ({said!r})")

    async def _output(self, *words: str) -> str:
        output = b""
        async with aclosing(self.git(*words)) as pieces:
            async for piece in pieces:
                if len(output := output + piece) > _MAX_SETTINGS:
                    raise failure(self._url, "its .gitmodules is larger than the limit of 1 MiB")
        return os.fsdecode(output)

    async def index(self, wanted: str) -> None:
        """Hash the pack's objects. Until then, only the server's word says that the tag `wanted` is of this commit."""
        await self._output("index-pack", "--threads=1", str(self._pack))
        if (await self._output("rev-parse", "--verify", f"{wanted}^{{commit}}")).strip() != self.commit:
            raise failure(self._url, f"{wanted} does not lead to the commit {self.commit}, as its server said")

    async def survey(self, entries: int) -> tuple[int, dict[str, str]]:
        """Add its entries to the count, and return that with each submodule's commit by its path."""
        submodules, rest = {}, b""
        async with aclosing(self.git("ls-tree", "-r", "-t", "-z", self.commit)) as pieces:
            async for piece in pieces:
                *lines, rest = (rest + piece).split(b"\0")
                if (entries := entries + len(lines)) > MAX_ENTRIES or max(map(len, (rest, *lines))) > MAX_PATH_BYTES:
                    raise failure(self._url, f"it has more than {MAX_ENTRIES:,} entries, or a path that is too long")
                for line in (os.fsdecode(each) for each in lines if each.startswith(b"160000 ")):
                    about, _, path = line.partition("\t")
                    submodules[path] = about.split()[2]
        return entries, submodules

    async def submodule_urls(self) -> dict[str, str]:
        if not await self._output("ls-tree", self.commit, ".gitmodules"):
            return {}
        listed = await self._output("config", "--no-includes", "--blob", f"{self.commit}:.gitmodules", "-z", "--list")
        settings = {name: value for name, _, value in (each.partition("\n") for each in listed.split("\0"))}
        paths = {name.removesuffix("path") + "url": path for name, path in settings.items() if name.endswith(".path")}
        return {path: settings[name] for name, path in paths.items() if name in settings}

    async def write_git_folder(self, ref: str, wanted: str, path: Path) -> None:
        def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
            return member.replace(uid=0, gid=0, mode=0o755 if member.isdir() else 0o644, deep=False)

        def write() -> None:
            (self._folder / "info/attributes").unlink()
            with tarfile.open(path, "w", dereference=True) as archive:
                archive.add(self._folder, ".git", filter=as_root)

        await self._output("read-tree", self.commit)
        await self._output("config", "core.bare", "false")
        await self._output("config", "remote.origin.url", without_logins(self._url))
        if ref.startswith("refs/"):
            await self._output("update-ref", ref, wanted)
        await in_thread(write)


def _beside(url: str, stated: str) -> str:
    """Return a submodule's URL, which may be relative to that of its repository."""
    if not re.match(r"\.\.?/", stated):
        return stated
    parts = urlsplit(url)  # `urljoin` does not know git://
    return parts._replace(path=posixpath.normpath(f"/{parts.path.lstrip('/')}/{stated}")).geturl()


class RepositoryFetch:
    def __init__(self, source: Repository, fetching: Fetching) -> None:
        self._source, self._fetching = source, fetching
        self._server = self._server_at(source.url)
        self._found: tuple[str, str, str] | None = None
        self._view = View()
        self._entries = self._repositories = 0

    def login_for(self, url: str) -> Headers:
        """A repository chooses its submodules' URLs, so those must not lead a login to another host or out of TLS."""
        secrets, is_own = self._fetching.secrets, is_same_site(url, self._source.url)
        if not is_own and urlsplit(url).scheme != "https":
            return {}
        login = authorization(secrets, "GIT", f".{urlsplit(url).netloc.rpartition('@')[2]}")
        return authorization(secrets, "GIT", "") if is_own and not login else login

    def _server_at(self, url: str) -> Server:
        target_of(url)
        return Server(self._fetching.web, url, self.login_for(url))

    async def _find(self) -> tuple[str, str, str]:
        if not self._found:
            self._found = _, wanted, commit = await self._server.find(self._source.ref)
            if (checksum := self._source.checksum) and not (commit.startswith(checksum) or wanted.startswith(checksum)):
                raise failure(self._source.url, f"its commit is {commit}, and --checksum says {checksum}")
        return self._found

    async def version(self) -> str:
        """Return the commit's ID. The server is not asked if the Dockerfile has that."""
        checksum = self._source.checksum or ""
        return checksum if COMMIT_ID.fullmatch(checksum) else (await self._find())[2]

    async def _saved(self, pieces: AsyncGenerator[bytes]) -> Path:
        async with aclosing(pieces):
            with (path := self._fetching.scratch()).open("wb") as file:
                await self._fetching.save(pieces, file)
        return path

    async def _add(self, server: Server, url: str, found: tuple[str, str, str], place: str) -> None:
        """Add a commit's files to the view at `place`, and then those of its submodules."""
        source, (ref, wanted, commit) = self._source, found
        self._repositories += 1
        if self._repositories > MAX_REPOSITORIES:
            raise failure(source.url, f"it has more than the limit of {MAX_REPOSITORIES - 1} submodules")
        pack = await self._saved(server.pack(wanted))
        with tempfile.TemporaryDirectory(prefix="sandyard-git-") as folder:
            async with asyncio.timeout(_TIMEOUT):
                await (clone := _Clone(url, Path(folder), pack, commit)).index(wanted)
                self._entries, submodules = await clone.survey(self._entries)
                urls = await clone.submodule_urls() if submodules and source.has_submodules else {}
                archives = [await self._saved(clone.git("-c", "tar.umask=022", "archive", f"--prefix={place}", commit))]
                if source.keeps_git_folder and not place:
                    self._fetching.reserve(pack.stat().st_size)
                    archives.append(self._fetching.scratch())
                    await clone.write_git_folder(ref, wanted, archives[-1])
        for archive in archives:
            await in_thread(partial(self._view.add_archive, archive, is_layer=False))
        wanted_folder = "/" + source.folder.strip("/")
        for path in sorted(submodules.keys() & urls.keys()):
            if is_within(f"/{place}{path}", wanted_folder) or is_within(wanted_folder, f"/{place}{path}"):
                inner, pinned = _beside(url, urls[path]), submodules[path]
                await self._add(self._server_at(inner), inner, ("HEAD", pinned, pinned), f"{place}{path}/")

    async def files(self) -> tuple[str, Node]:
        await self._add(self._server, self._source.url, await self._find(), "")
        if not ((node := self._view.find(self._source.folder)) and node.member.isdir()):
            raise failure(self._source.url, f"it has no folder {self._source.folder[:200]!r}")
        return "", node
