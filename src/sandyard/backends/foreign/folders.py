"""Puts the guest into a folder of its own in a container, finds that again from the sandbox's ID, and removes it."""

import asyncio
import posixpath
from contextlib import suppress

from sandyard.backends.contract import failed
from sandyard.backends.foreign.container import CannotRunError, Container, Folder, script
from sandyard.binaries import binary

# With a read-only root, /dev is often the only file system that root may both write to and run programs from.
_USUAL_PLACES = "/tmp", "/var/tmp", "/"
_LAST_PLACES = "/dev/shm", "/run", "/dev"

# It runs an empty script first, which fails on a noexec mount. The guest can be run only once it is whole.
_STORE = """
mkdir -m 700 "$1" || { echo "sandyard: no"; exit; }
cd "$1" && echo >guest && chmod 700 guest && ./guest && chmod 600 guest && echo "sandyard: send" &&
  head -c "$2" >guest && [ $(wc -c <guest) = "$2" ] && chmod 700 guest && echo "sandyard: stored" && exit
cd /; rm -rf "$1"; echo "sandyard: no"
"""
# A folder of another user's could hold any program under the guest's name.
_FIND = """
found= number=0
for folder; do
  [ -d "$folder" ] && [ ! -L "$folder" ] && [ -O "$folder" ] && found="$found $number"
  number=$((number + 1))
done
echo "sandyard: $found"
"""
_REMOVE = 'rm -rf "$1"; echo "sandyard: done"'


def lacks_guest(arch: str) -> str | None:
    if arch.isidentifier() and binary("guest", arch).exists():
        return None
    return f"it runs {arch[:40]}, and this installation has no guest for that; install Sandyard with SANDYARD_ARCHES"


def _name(sandbox_id: str) -> str:
    return f".sandyard-{sandbox_id}"


def _places(container: Container) -> list[str]:
    return [*dict.fromkeys([*_USUAL_PLACES, *container.scratch, *_LAST_PLACES])]


async def _store(container: Container, path: str, program: bytes) -> bool:
    async with container.talking(script(_STORE, path, str(len(program)))) as conversation:
        if await conversation.answer() != "send":
            return False
        conversation.send(program)
        return await conversation.answer() == "stored"


async def install(container: Container, sandbox_id: str) -> Folder:
    """Prefer the container's shell, which sees its real mounts and leaves files that its user can remove."""
    if lack := lacks_guest(arch := await container.arch()):
        raise failed(lack)
    program = await asyncio.to_thread(binary("guest", arch).read_bytes)
    places = _places(container)
    why = f"its user can run no program from {', '.join(places)}, or it lacks mkdir, chmod, head or wc"
    try:
        for place in places:
            if await _store(container, path := posixpath.join(place, _name(sandbox_id)), program):
                return Folder(path)
    except CannotRunError:
        why = "it has no sh, and its root is read-only"
    if folder := await container.copy_in(_name(sandbox_id), program):
        return folder
    raise failed(f"the guest cannot be put into it: {why}; give it a volume at /tmp that its user can write to")


async def find(container: Container, sandbox_id: str) -> list[Folder]:
    paths = [posixpath.join(place, _name(sandbox_id)) for place in _places(container)]
    numbers = []
    with suppress(CannotRunError):
        numbers = (await container.ask(script(_FIND, *paths))).split()
    stored = [Folder(path) for number, path in enumerate(paths) if str(number) in numbers]
    return [*dict.fromkeys(stored + await container.copies(_name(sandbox_id)))]


async def remove(container: Container, folder: Folder) -> None:
    """Have the guest remove itself. If it is damaged, use the container's `rm`, where there is one."""
    with suppress(CannotRunError):
        if await container.ask(folder.command("--remove"), as_root=folder.of_root) == "removed":
            return
    with suppress(CannotRunError):
        await container.ask(script(_REMOVE, folder.path))
