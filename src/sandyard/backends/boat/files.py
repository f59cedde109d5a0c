"""Implements file calls on Boat. Contents travel by its file API, and so stay out of its command history."""

import base64
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import accumulate, pairwise

from boat_sdk.models.command_response import CommandResponse

from sandyard.backends.boat.shell import Shell, errno_of, library, quoted
from sandyard.backends.hosted.calls import CallError
from sandyard.backends.hosted.remote import Node, Piece, Step, in_sandbox
from sandyard.model.errors import invalid
from sandyard.model.files import KINDS
from sandyard.model.plane import PlaneLostError
from sandyard.model.validation import unraw

_MAX_LISTING_BYTES = 64 << 20
_MAX_INLINE = 24 << 10  # a command is one argument to a shell, and quoting makes it longer


@contextmanager
def untrusted() -> Iterator[None]:
    """Treat an unreadable answer as a lost connection, since the workload can replace a script's programs."""
    try:
        yield
    except (ValueError, ArithmeticError, LookupError, zlib.error):
        raise PlaneLostError("a helper in the sandbox gave an answer that makes no sense") from None


def _node(facts: bytes, below: bytes, target: bytes) -> Node:
    kind, mode, uid, gid, size, mtime, inode = facts.decode().split()
    numbers = int(mode, 8) & 0o7777, int(uid), int(gid), abs(int(size)), int(Decimal(mtime[:40]).scaleb(9)), int(inode)
    return Node(unraw(below), KINDS.get(ord(kind[0]), "other"), *numbers, unraw(target))


def _line(step: Step, offset: int) -> str:
    mode = "" if step.mode is None else f"{step.mode:05o}"  # with fewer digits, a folder keeps its set-ID bits
    time = "" if step.mtime_ns is None else f"{Decimal(step.mtime_ns).scaleb(-9):f}"
    return quoted("step", step.action, step.path, step.other, mode, time, step.sha256, offset, len(step.data))


class BoatFiles(Shell):
    async def _discard(self, path: str) -> None:
        with suppress(CallError):
            await self.api.call(self.api.sdk.delete_file, self.machine, path)

    async def _run_calls(self, calls: str, scratch: str, *, repeatable: bool) -> CommandResponse:
        """Run a script. A long one is sent as a file, which stays for as long as it may be run again."""
        script = f"{library('files.sh')}SCRATCH={scratch}\n{calls}\n"
        if len(script) <= _MAX_INLINE:
            return await self.run(script, repeatable=repeatable)
        await self.write(path := self.scratch_path(), (script if repeatable else f"rm -f {path}\n{script}").encode())
        try:
            return await self.run(f". {path}", repeatable=repeatable)
        finally:
            if repeatable:
                await self._discard(path)

    async def walk(self, path: str, depth: int, pattern: str | None, limit: int, *, follow: bool) -> list[Node]:
        call = quoted("walk", "-H" if follow else "-P", path, depth, limit, *([] if pattern is None else [pattern]))
        done = await self.run(library("files.sh") + call)
        if done.exit_code:
            raise in_sandbox(errno_of(done), path)
        too_many = invalid(f"the names under {path!r} take too much room; ask for fewer", "too_many_entries")
        if done.stdout_truncated:
            raise too_many
        with untrusted():
            packed = zlib.decompressobj(31)
            fields = packed.decompress(base64.b64decode(done.stdout), _MAX_LISTING_BYTES).split(b"\0", 3 * limit + 3)
            if not packed.eof:
                raise too_many
            nodes = [_node(*fields[at : at + 3]) for at in range(0, len(fields) - 1, 3)]
            if nodes[0].kind == "symlink" and follow:
                raise in_sandbox("ENOENT", path)
        return nodes

    async def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        calls = "\n".join(quoted("piece", piece.path, piece.offset, piece.length) for piece in pieces)
        scratch = self.scratch_path()
        done = await self._run_calls(f'mkdir -p {self.state}\n: >"$SCRATCH"\n{calls}', scratch, repeatable=True)
        with untrusted():
            ends = [int(word) for word in done.stdout.split()]
            if done.exit_code:
                raise in_sandbox(errno_of(done), pieces[len(ends)].path)
            try:
                data = base64.b64decode((await self.ask(self.api.sdk.read_file, scratch, "base64")).content)
            finally:
                await self._discard(scratch)
            if ends[len(pieces) - 1 :] != [len(data)]:
                raise ValueError
        return [data[start:end] for start, end in pairwise([0, *ends])]

    async def apply(self, steps: Sequence[Step]) -> tuple[list[bool], str | None]:
        scratch, offsets = self.scratch_path(), accumulate((len(step.data) for step in steps), initial=0)
        calls = "\n".join(map(_line, steps, offsets))
        if any(step.action == "append" for step in steps):
            await self.write(scratch, b"".join(step.data for step in steps))
            calls = f"trap 'rm -f \"$SCRATCH\"' EXIT\n{calls}"
        done = await self._run_calls(calls, scratch, repeatable=False)
        changed = [word == "1" for word in done.stdout.split()]
        with untrusted():
            if not 0 < len(changed) <= len(steps) or (len(changed) < len(steps) and not done.exit_code):
                raise ValueError
        return changed, errno_of(done) if done.exit_code else None
