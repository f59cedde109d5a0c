"""Changes a sandbox's network from a container that then exits, so that the sandbox never has that power."""

from collections.abc import Sequence

from sandyard.backends.contract import failed
from sandyard.backends.docker import container
from sandyard.backends.docker.container import name_of
from sandyard.backends.docker.engine import Engine

NETWORK_HELPER = "-diverter"  # follows the name of its sandbox's container


async def send_netlink(
    engine: Engine, sandbox_id: str, steps: Sequence[tuple[str, str]], arch: str, *, processes_of: str | None = None
) -> None:
    """Send pairs of a protocol and messages in hex. To the sender, process 1 is that of `processes_of`."""
    name, summary = name_of(sandbox_id) + NETWORK_HELPER, "its network could not be set up"
    await engine.remove(name)
    try:
        async with engine.calling(summary) as client:
            inspected = await engine.container(name_of(sandbox_id)).show()
            helper = await client.containers.create(container.network_helper(inspected, steps, processes_of), name=name)
            await engine.add_guest(name, arch)
            await helper.start()
            if code := (await helper.wait())["StatusCode"]:
                needs = "veth and bridge devices" if processes_of else "nftables NAT"
                raise failed(f"{summary}: its helper exited {code}; the engine's kernel needs {needs}")
    finally:
        await engine.remove(name)
