"""The defaults that a large image depends on. benchmarks/large_image.py starts a real one."""

import asyncio

import pytest

from sandyard.images.settings import ImageSettings
from sandyard.model.image import Image, Layer
from sandyard.model.units import GIB
from sandyard.server.control.startup import LONGEST_PULL, StartupClock

LARGE = Image(
    digest="",
    config_digest="",
    arch="amd64",
    layers=[Layer(digest="", diff_id="", size=10 * GIB, unpacked_size=20 * GIB)],
    env={},
    user="0",
    workdir="/",
)


def test_the_default_store_holds_a_large_image_and_leaves_a_part_of_the_disk_free():
    assert [ImageSettings().store_limit(room * GIB) // GIB for room in (10, 40, 60, 4000)] == [20, 30, 45, 100]
    assert ImageSettings(max_size="1G").store_limit(4000 * GIB) == GIB


@pytest.mark.parametrize("elastic", [True, False])
def test_only_the_default_startup_timeout_leaves_out_the_time_for_the_image(elastic):
    async def check():
        async with asyncio.timeout(300) as timeout:
            clock, deadline, now = (
                StartupClock(timeout, elastic=elastic),
                timeout.when(),
                asyncio.get_running_loop().time,
            )
            began = now()
            with clock.pulling():
                assert timeout.when() == deadline + LONGEST_PULL * elastic
                await asyncio.sleep(0.02)
            assert (0.01 < timeout.when() - deadline <= now() - began + 0.001) == elastic
            deadline = timeout.when()
            clock.allow_for(LARGE)
            assert timeout.when() == deadline + 20 * 60 * elastic

    asyncio.run(check())


def test_a_cancel_is_not_put_off_by_the_time_for_the_image():
    async def check():
        async with asyncio.timeout(300) as timeout:
            clock = StartupClock(timeout, elastic=True)
            clock.end_within(100)
            deadline = timeout.when()
            with clock.pulling():
                clock.allow_for(LARGE)
                assert timeout.when() == deadline

    asyncio.run(check())
