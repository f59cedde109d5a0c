"""The file that a guest leaves behind is not trusted."""

from hypothesis import given
from hypothesis import strategies as st

from sandyard.guest.protocol import u8, u32, u64
from sandyard.guest.results import parse

STATE = b"".join([u8(1), u8(0), u32(3), u32(7), u64(4), u64(2), u64(1), u64(2), u8(0), u8(0)]).hex().encode()
WHOLE = b"state p %s\noutput p 0 0 4\nout\noutput p 1 4 2\ne\n" % STATE


def test_states_and_output_are_read():
    [(name, result)] = parse(WHOLE).items()
    assert (name, result.state.exit_code) == ("p", 3)
    assert [(chunk.stream, chunk.data, chunk.cursor) for chunk in result.chunks] == [
        ("stdout", b"out\n", 4),
        ("stderr", b"e\n", 6),
    ]


@given(
    st.integers(0, len(WHOLE)), st.binary(max_size=12) | st.text("0123456789 -\n").map(str.encode), st.integers(0, 9)
)
def test_a_damaged_file_gives_ordered_output_within_the_stated_size(at, inserted, removed):
    for result in parse(WHOLE[:at] + inserted + WHOLE[at + removed :]).values():
        cursor = 0
        for chunk in result.chunks:
            assert chunk.skipped >= 0 and chunk.cursor == cursor + chunk.skipped + len(chunk.data)
            cursor = chunk.cursor
        assert cursor <= result.state.output_size
