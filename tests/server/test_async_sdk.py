import asyncio

import pytest

from sandyard import AsyncClient, AsyncSandbox
from sandyard.testing.target import commands_in, eventually

pytestmark = pytest.mark.usefixtures("shared")


async def test_it_does_the_main_job(scratch):
    (scratch / "in.txt").write_text("hello")
    async with AsyncSandbox.create() as box:
        await box.files.upload(scratch / "in.txt", "in.txt")
        async with box.files.watch() as changes:
            results = await asyncio.gather(*(box.exec(f"echo {n}; wc -c < in.txt > out{n}") for n in range(20)))
            assert (await anext(changes)).change == "created"
        process = await box.spawn(["cat"])
        await process.write("fed")
        await process.close_stdin()
        assert [chunk.data async for chunk in process.stream()] == [b"fed"]
        assert (await box.files.download("out7", scratch / "out")).verified
    assert [result.stdout for result in results] == [f"{n}\n" for n in range(20)]
    assert ((scratch / "out").read_text(), box.latest.cleanup) == ("5\n", "confirmed")


async def test_create_can_be_awaited_or_made_a_task():
    for box in (await AsyncSandbox.create(), await asyncio.create_task(AsyncSandbox.create())):
        async with box:
            assert box.latest.usable


async def test_cancelling_exec_kills_the_command(box):
    async with AsyncSandbox.connect(box.id) as same:
        task = asyncio.create_task(same.exec("setsid sleep 901 & sleep 902"))
        while "sleep 901" not in await asyncio.to_thread(commands_in, box):
            pass
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert any(info.status == "cancelled" for info in box.processes())
    assert not any(command.startswith("sleep") for command in commands_in(box))


async def test_cancelling_spawn_before_its_answer_is_read_kills_the_command(box):
    async with AsyncSandbox.connect(box.id) as same:
        task = asyncio.create_task(same.spawn(["sleep", "903"]))
        await asyncio.sleep(0)
        eventually(lambda: "sleep 903" in commands_in(box))  # this holds the loop
        assert task.cancel()
        await asyncio.wait([task])
    assert "sleep 903" not in commands_in(box)


async def test_cancelling_a_replayed_create_spares_the_sandbox_that_is_in_use():
    async with AsyncClient() as client, client.create(request_id="in-use") as box:
        task = asyncio.create_task(client.create(request_id="in-use"))
        await asyncio.sleep(0)
        assert task.cancel()
        await asyncio.wait([task])
        assert (await box.info()).usable


async def test_cancelling_create_at_any_point_leaves_no_sandbox():
    async with AsyncClient() as client:
        for delay in range(0, 24, 2):
            task = asyncio.create_task(client.create(labels={"case": "cancel"}))
            await asyncio.sleep(delay / 1000)
            if not task.cancel():
                await task.result().delete()
            await asyncio.wait([task])
        made = await client.list(labels={"case": "cancel"}, include_ended=True)
    assert any(info.state == "cancelled" for info in made)
    assert {info.cleanup for info in made} == {"confirmed"}


async def test_a_download_that_is_cancelled_at_any_point_leaves_all_of_it_or_nothing(scratch):
    async with AsyncSandbox.create() as box:
        await box.exec("mkdir d; cd d; touch $(seq 1500)", check=True)
        for delay in (5, 20, 50, 100, 150, 200, 300):
            (folder := scratch / str(delay)).mkdir()
            task = asyncio.create_task(box.files.download("d", folder))
            await asyncio.sleep(delay / 1000)
            task.cancel()
            await asyncio.wait([task])
            assert len(list(folder.iterdir())) in (0, 1500)
    assert not list(scratch.glob("*/.sandyard-*"))
