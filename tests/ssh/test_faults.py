"""Connections that drop or fall silent, machines that restart, and servers that share a machine."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sandyard.backends.contract import Alive, BackendError, Ended
from sandyard.model.plane import Context
from sandyard.model.request import SandboxRequest
from sandyard.testing.target import eventually
from support.harness import is_gone, refusal
from support.sshd import running_machine

pytestmark = pytest.mark.engines

ROOT, REQUEST = Context("0", "/"), SandboxRequest(ttl=120)
PLAN = 5000  # bytes; of all that a driver sends once it has probed, only the order to start a sandbox has more


@pytest.mark.parametrize("fault", ["cut", "silence"])
def test_a_command_goes_on_through_a_lost_connection(own, machine, wire, fault):
    own.configure(machine.table(port=wire.port, keepalive=0.3))
    with own.client.create() as box:
        process = box.spawn("echo x >> n; echo a; sleep 0.5; seq 20000; exit 3")
        chunks = process.stream()
        assert next(chunks).data == b"a\n"
        before = set(machine.processes("launcher-"))
        getattr(wire, fault)()
        assert b"".join(chunk.data for chunk in chunks).split() == [b"%d" % number for number in range(1, 20001)]
        assert (process.latest.exit_code, box.files.read("n")) == (3, b"x\n")
        assert before and all(map(is_gone, before))

        def lose_the_answer(connection, data, outward):
            if not outward and machine.kept(f"*/sandboxes/{box.id}/fs/root/workspace/m"):
                wire.meddle = lambda *_: None
                getattr(wire, fault)()

        wire.meddle, connections = lose_the_answer, len(wire.connections)
        assert box.exec("echo x >> m; sleep 0.1; cat m").stdout == "x\n"
        assert len(wire.connections) > connections


def test_an_unreachable_machine_is_not_judged_and_keeps_the_ttl(own, machine, wire):
    own.configure(machine.table(port=wire.port, connect_timeout=5))
    kept, deleted = own.client.create(), own.client.create()
    process = kept.spawn("read line; echo $line")
    brief = own.client.create(ttl=2)
    wire.down = True
    wire.cut()
    assert (kept.info().state, own.client.backends()[0].capabilities.health) == ("running", "down")
    assert refusal(own.client.create).code == "UNAVAILABLE"
    own.client.connect(deleted.id).cancel(wait=False)
    eventually(lambda: deleted.info().cleanup == "unknown")
    own.kill_server()
    eventually(lambda: not machine.kept(f"*/sandboxes/{brief.id}/fs") and len(machine.guests()) == 2)
    eventually(lambda: brief.info().cleanup == "unknown")
    assert (kept.info().state, kept.process(process.id).latest.status) == ("running", "running")
    wire.down = False
    process.write("back\n")
    assert process.wait().stdout == "back\n"
    assert [box.delete().cleanup for box in (kept, deleted, brief)] == ["confirmed"] * 3


@pytest.mark.parametrize("fault", ["cut", "silence"])
@pytest.mark.parametrize("lost", ["order", "answer"])
async def test_a_create_that_loses_its_connection_makes_one_sandbox(driver_for, machine, wire, fault, lost):
    driver = driver_for(port=wire.port, keepalive=0.3)
    await driver.capabilities()

    def meddle(connection, data, outward):
        if len(data) > PLAN if lost == "order" else not outward and machine.kept("*/sandboxes/one/fs"):
            wire.meddle = lambda *_: None
            getattr(wire, fault)()

    wire.meddle = meddle
    instance = await driver.create("one", REQUEST, None)
    with closing(await driver.connect("one", instance)) as plane:
        await plane.mkdir(ROOT, "/mine", 0o755)
        wire.release()  # an order that was held up must not replace it now
        await asyncio.sleep(0.3)
        assert (await plane.stat(ROOT, "/mine")).is_dir
    assert (len(wire.connections) > 1, len(machine.guests())) == (True, 1)
    assert await driver.delete("one")


async def test_an_order_that_is_held_up_is_unknown_and_cannot_overtake_the_delete(driver_for, machine, wire):
    driver = driver_for(port=wire.port, keepalive=0.3, connect_timeout=3)
    await driver.capabilities()

    def meddle(connection, data, outward):
        if len(data) > PLAN:
            wire.down, wire.meddle = True, lambda *_: None
            wire.silence()

    wire.meddle = meddle
    with pytest.raises(BackendError, match="not known") as raised:
        await driver.create("late", REQUEST, None)
    assert raised.value.effect == "unknown"
    for call in (driver.host(), driver.find("late"), driver.delete("late"), driver.owned()):
        with pytest.raises(BackendError, match="cannot be reached"):
            await call
    wire.down = False
    await driver.capabilities(refresh=True)
    assert not await driver.delete("late")
    wire.release()
    await asyncio.sleep(0.3)
    assert await driver.owned() == []


async def test_another_server_takes_over_and_clocks_need_not_agree(driver_for, machine, monkeypatch):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() - 3600)
    first, second = driver_for(), driver_for()
    await asyncio.gather(first.capabilities(), second.capabilities())
    instance = await first.create("shared", SandboxRequest(ttl=4, on_expiry="stop"), None)
    assert (instance.host, await second.owned()) == (await second.host(), ["shared"])
    await second.extend("shared", instance, deadline := instance.expires_at + 1)
    with (
        closing(await first.connect("shared", instance)) as ours,
        closing(await second.connect("shared", instance)) as theirs,
    ):
        await ours.mkdir(ROOT, "/kept", 0o755)
        assert (theirs.boot_id, await second.find("shared")) == (ours.boot_id, Alive())
        await theirs.wait_closed()
    ended = await second.find("shared")
    assert (ended.failure, ended.at) == (None, pytest.approx(deadline, abs=0.5))
    assert ended.keep_until == pytest.approx(deadline + REQUEST.retain, abs=0.5)
    assert await second.stopping.stop("shared")
    with closing(await first.connect("shared", await second.stopping.resume("shared", REQUEST, instance))) as plane:
        assert (await plane.stat(ROOT, "/kept")).is_dir
    assert [await first.delete("shared"), await second.delete("shared")] == [True, False]


async def test_a_restart_fails_what_ran_and_keeps_what_was_stopped(driver_for, scratch):
    with running_machine(scratch / "restarted") as machine:
        driver = driver_for(**machine.keys())
        await driver.create("ran", REQUEST, None)
        instance = await driver.create("stopped", REQUEST, None)
        with closing(await driver.connect("stopped", instance)) as plane:
            await plane.mkdir(ROOT, "/kept", 0o755)
        assert await driver.stopping.stop("stopped")
        machine.power_off()
        machine.start()
        assert isinstance(ended := await driver.find("ran"), Ended) and "restarted" in ended.failure.message
        for path in machine.kept("*/templates"):  # as another server's tidying might
            await driver.capabilities()
            path.rename(scratch / "removed")
        with closing(
            await driver.connect("stopped", await driver.stopping.resume("stopped", REQUEST, instance))
        ) as plane:
            assert (await plane.stat(ROOT, "/kept")).is_dir
        assert await driver.delete("ran") and await driver.delete("stopped")
        assert (machine.leftovers(), await driver.host() != await driver_for().host()) == ([], True)


async def test_a_call_that_loses_its_machine_is_not_answered_by_another(driver_for, machine, wire, scratch):
    with running_machine(scratch / "other") as other:
        other.write("etc/ssh/authorized", machine.authorized)
        driver = driver_for(port=wire.port, host_key=f"{machine.host_key}\n{other.host_key}")
        instance = await driver.create("here", REQUEST, None)
        wire.target, wire.meddle = other.port, lambda connection, *_: connection is wire.connections[0] and wire.cut()
        with pytest.raises(BackendError, match="another machine") as raised:
            await driver.find("here")
        assert (raised.value.effect, await driver.host() != instance.host) == ("unknown", True)
    assert await driver_for(port=machine.port).delete("here")


@pytest.mark.parametrize("user", ["root", "ranged"])
async def test_what_a_killed_launcher_leaves_is_removed(driver_for, machine, user):
    driver = driver_for(user=user)
    await driver.create("orphan", REQUEST, None)
    [guest] = machine.guests()
    guest.parent().kill()
    eventually(lambda: is_gone(guest))
    assert "its launcher was killed" in (await driver.find("orphan")).failure.message
    assert machine.kept("*/sandboxes/orphan/fs", user) and await driver.delete("orphan")


def test_forty_sandboxes_share_one_login_and_a_stuck_one_holds_up_no_other(own, machine):
    own.configure(machine.table())
    logins = machine.logins()
    with ThreadPoolExecutor(40) as pool:
        stuck = own.client.create()
        [guest] = machine.guests()
        guest.suspend()
        writing = pool.submit(stuck.files.write, "large", bytes(8 << 20))
        boxes = list(pool.map(lambda _: own.client.create(), range(39)))
        processes = [box.spawn("cat /proc/self/uid_map; cat") for box in boxes]
        for process in processes:
            process.close_stdin()
        assert len({process.wait().stdout for process in processes}) == 39  # each has IDs of its own
        assert not writing.done()
        guest.resume()
        assert writing.result().size == 8 << 20
        assert set(pool.map(lambda box: box.delete().cleanup, [stuck, *boxes])) == {"confirmed"}
    assert machine.logins() == logins + 1
