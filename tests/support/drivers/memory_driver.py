"""A backend that is only data, on a clock that the test moves. It stands in for a real one in the state machine."""

import asyncio
import itertools
import time
from collections import Counter
from dataclasses import dataclass, field

from sandyard.backends.contract import Alive, BackendError, Driver, Ended, Pausing, Stopping
from sandyard.model.capabilities import Capabilities
from sandyard.model.plane import Instance, PlaneLostError, ProcessState, UnknownProcessError
from sandyard.model.process import ProcessStatus
from sandyard.model.sandbox import Failure, FailureCategory, Limits

BROKEN = FailureCategory.INFRASTRUCTURE_ERROR
_boots = itertools.count()


@dataclass
class Machine:
    deadline: float
    boot_id: str = field(default_factory=lambda: str(next(_boots)))
    on: bool = True
    paused: bool = False
    started: set = field(default_factory=set)
    planes: list = field(default_factory=list)

    @property
    def alive(self):
        return self.on and time.time() < self.deadline

    def hang_up(self):
        while self.planes:
            self.planes.pop().close()


@dataclass
class World:
    machines: dict = field(default_factory=dict)
    runs: Counter = field(default_factory=Counter)
    changes: int = 0
    faults: list = field(default_factory=list)  # for the next calls, whichever they are
    crashed: asyncio.Event = field(default_factory=asyncio.Event)

    async def call(self, act, error, *, changes=True):
        fault = self.faults.pop(0) if self.faults else None
        if fault in (None, "lose", "crash after"):
            result, self.changes = act(), self.changes + changes
        if fault and fault.startswith("crash"):
            self.crashed.set()
            await asyncio.Event().wait()
        if fault:
            raise error("none" if fault == "down" else "unknown")
        return result


class Plane:
    def __init__(self, world, machine):
        self._world, self._machine, self._closed = world, machine, asyncio.Event()
        self.boot_id = machine.boot_id
        machine.planes.append(self)

    @property
    def closed(self):
        return self._closed.is_set()

    def close(self):
        self._closed.set()

    async def wait_closed(self):
        await self._closed.wait()

    def _lost(self, _=None):
        self.close()
        return PlaneLostError("the connection broke")

    async def follow(self, process_id, launch):
        def start():
            if self.closed:
                raise self._lost()
            if process_id not in self._machine.started:
                if not launch:
                    raise UnknownProcessError
                self._machine.started.add(process_id)
                self._world.runs[launch.command] += 1

        await self._world.call(start, self._lost, changes=False)
        yield ProcessState(ProcessStatus.EXITED, 0, None, False, 0, 0, time.time())

    async def output(self, process_id, cursor, *, follow):
        if process_id not in self._machine.started:
            raise UnknownProcessError
        yield ProcessState(ProcessStatus.EXITED, 0, None, False, 0, 0, time.time())


class _InWorld:
    def __init__(self, world):
        self.world, self._machines = world, world.machines

    async def _call(self, act, *, changes=True):
        return await self.world.call(
            act, lambda effect: BackendError(BROKEN, "a fault", effect=effect), changes=changes
        )

    def _alive(self, sandbox_id):
        if sandbox_id not in self._machines or not self._machines[sandbox_id].alive:
            raise BackendError(BROKEN, "it does not run")
        return self._machines[sandbox_id]

    def _boot(self, sandbox_id, request):
        machine = self._machines[sandbox_id] = Machine(time.time() + request.ttl)
        return Instance(handle={}, expires_at=machine.deadline, limits=Limits(), env={}, user="0", workdir="/")


class MemoryStopping(_InWorld, Stopping):
    async def resume(self, sandbox_id, request, instance):
        if sandbox_id not in self._machines:
            raise BackendError(BROKEN, "it is gone")
        return await self._call(lambda: self._boot(sandbox_id, request))

    async def stop(self, sandbox_id):
        def act():
            if machine := self._machines.get(sandbox_id):
                machine.on = False
                machine.hang_up()
            return machine is not None

        return await self._call(act)

    async def keep_files(self, sandbox_id):
        pass


class MemoryPausing(_InWorld, Pausing):
    async def set_paused(self, sandbox_id, instance, paused):
        await self._call(lambda: setattr(self._alive(sandbox_id), "paused", paused))


class MemoryDriver(_InWorld, Driver):
    world = None

    def __init__(self, installation, options):
        super().__init__(self.world)
        self.stopping = MemoryStopping(self.world)
        self.pausing = MemoryPausing(self.world)

    async def capabilities(self, *, refresh=False):
        return Capabilities(isolation="container", arch="any")

    async def create(self, sandbox_id, request, image):
        return await self._call(lambda: self._boot(sandbox_id, request))

    async def find(self, sandbox_id):
        def look():
            if not (machine := self._machines.get(sandbox_id)) or machine.alive:
                return machine and Alive()
            return Ended(machine.deadline, None) if machine.on else Ended(None, Failure(category=BROKEN, message="off"))

        return await self._call(look, changes=False)

    async def connect(self, sandbox_id, instance):
        return await self._call(lambda: Plane(self.world, self._alive(sandbox_id)), changes=False)

    async def extend(self, sandbox_id, instance, deadline):
        machine = self._alive(sandbox_id)
        await self._call(lambda: setattr(machine, "deadline", max(machine.deadline, deadline)))

    async def delete(self, sandbox_id):
        return await self._call(lambda: self._machines.pop(sandbox_id, None) is not None)

    async def owned(self):
        return list(self._machines)
