"""Small random changes to bytes."""

from hypothesis import strategies as st

edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=3)


def edited(data, changes):
    for place, removed, inserted in changes:
        at = int(place * len(data))
        data = data[:at] + inserted.ljust(removed, b"\0")[: max(removed, 1)] + data[at + removed :]
    return data
