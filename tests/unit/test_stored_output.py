from hypothesis import given
from hypothesis import strategies as st

from sandyard.server.store.output import Segment, chunks

PIECES = st.lists(st.tuples(st.sampled_from(["stdout", "stderr"]), st.binary(min_size=1, max_size=8)), min_size=1)


def bytes_of(run):
    return [(chunk.stream, byte) for chunk in chunks([run], run.start) for byte in chunk.data]


@given(PIECES, st.data())
def test_a_run_that_overlaps_what_is_stored_keeps_the_rest(pieces, data):
    run = Segment(10, 10)
    for piece in pieces:
        run.append(*piece)
    position = data.draw(st.integers(0, run.end - 1))
    rest = run.since(position)
    assert (rest.start, rest.end, bytes_of(rest)) == (
        max(position, 10),
        run.end,
        bytes_of(run)[max(position - 10, 0) :],
    )
