"""A Hypothesis strategy for corrupt files."""

from hypothesis import strategies as st

MAX_OFFSET = 4000  # Headers are at the start of a file.


@st.composite
def corrupt_bytes(draw, content):
    """Overwrite some bytes of `content`, and truncate it in about half of the examples."""
    corrupted = bytearray(content)
    offsets = st.integers(0, min(MAX_OFFSET, len(content) - 1))
    for offset, value in draw(st.dictionaries(offsets, st.integers(0, 255))).items():
        corrupted[offset] = value
    return bytes(corrupted[: draw(st.integers(0, 2 * len(content)))])
