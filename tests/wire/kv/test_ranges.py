import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from wire.kv.plan import Ranges


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 20)), min_size=1), st.integers(1, 50))
def test_parts_hold_the_same_bytes_in_order_and_all_but_the_last_are_full(pieces, limit):
    every = [byte for offset, length in pieces for byte in range(offset, offset + length)]
    parts = Ranges(*np.array(pieces).T).split(limit)
    found = [[byte for piece in part.slices() for byte in range(piece.start, piece.stop)] for part in parts]
    assert found == [every[start : start + limit] for start in range(0, len(every), limit)]
