from hypothesis import given
from hypothesis import strategies as st

from sandyard.model.process import Chunk
from sandyard.store.output import HEAD, Run, chunks

PIECES = st.lists(st.tuples(st.sampled_from(["stdout", "stderr"]), st.binary(min_size=1, max_size=8)), min_size=1)


def bytes_of(run):
    return [(chunk.stream, byte) for chunk in chunks([run], run.start) for byte in chunk.data]


@given(PIECES, st.data())
def test_a_run_that_overlaps_what_is_stored_keeps_the_rest(pieces, data):
    run = Run(10, 10)
    for piece in pieces:
        run.append(*piece)
    position = data.draw(st.integers(0, run.end - 1))
    rest = run.since(position)
    assert (rest.start, rest.end, bytes_of(rest)) == (
        max(position, 10),
        run.end,
        bytes_of(run)[max(position - 10, 0) :],
    )


def test_what_is_held_for_a_reader_stops_at_a_gap_and_at_the_end_of_the_head():
    gapped, long = Run(0, 0), Run(HEAD - 2, HEAD - 2)
    for chunk in (Chunk("stdout", b"ab", 2, 0), Chunk("stdout", b"e", 5, 2), Chunk("stdout", b"f", 6, 0)):
        gapped.extend_head(chunk)
    for chunk in (Chunk("stdout", b"abc", HEAD + 1, 0), Chunk("stdout", b"d", HEAD + 2, 0)):
        long.extend_head(chunk)
    assert bytes_of(gapped) == bytes_of(long) == [("stdout", byte) for byte in b"ab"]
