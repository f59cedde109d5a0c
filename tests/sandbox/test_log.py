"""The guest's log, at any capacity and with any mix of the two streams."""

import random

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

WRITER = """
import os, random, sys
choices = random.Random(int(sys.argv[1]))
for _ in range(40):
    os.write(choices.choice([1, 2]), choices.randbytes(choices.choice([1, 7, 3000, 60000])))
"""


def written(seed):
    choices, streams = random.Random(seed), {1: b"", 2: b""}
    for _ in range(40):
        stream = choices.choice([1, 2])
        streams[stream] += choices.randbytes(choices.choice([1, 7, 3000, 60000]))
    return streams[1], streams[2]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(seed=st.integers(0, 1000), capacity=st.integers(1, 20) | st.integers(2000, 5000) | st.integers(60000, 400000))
def test_an_attached_reader_gets_every_byte_and_a_later_one_the_head_and_the_tail(box, seed, capacity):
    process = box.spawn(["python3", "-Sc", WRITER, str(seed)], max_output=capacity)
    chunks = list(process.stream())
    by_stream = tuple(b"".join(chunk.data for chunk in chunks if chunk.stream == name) for name in ("stdout", "stderr"))
    assert by_stream == written(seed)

    whole = [(chunk.stream, byte) for chunk in chunks for byte in chunk.data]
    later = [(chunk.stream, byte) for chunk in process.stream() for byte in chunk.data]
    head, tail = capacity // 2, capacity - capacity // 2
    assert later == (whole if len(whole) <= capacity else whole[:head] + whole[-tail:])
