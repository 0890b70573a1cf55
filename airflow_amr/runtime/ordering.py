"""Orders and compares byte strings in bulk."""

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.storage.lines import Binaries, Ints, bytes_of, offsets_of, take, to_numpy

_PREFIX_BYTES = 7
_PREFIX_MASKS = np.array([(2 ** (8 * size) - 1) << (64 - 8 * size) for size in (*range(8), 7)], np.uint64)


def stable_order(keys: Binaries, *, in_runs: bool = False) -> Ints:
    """The indices that sort `keys` bytewise, ties in their given order. Say `in_runs` if they are a few sorted runs.

    Numbers sort several times faster than strings, so strings are compared only where their first bytes tie.
    """
    prefixes = _prefixes(keys)
    order = np.argsort(prefixes, kind="stable" if in_runs else None)
    prefixes = prefixes[order]
    same = prefixes[1:] == prefixes[:-1]
    if in_runs:
        same &= prefixes[1:] & 0xFF > _PREFIX_BYTES  # shorter keys that tie are equal, and in order already
    unsettled = np.zeros(len(keys), bool)
    unsettled[1:] = same
    unsettled[:-1] |= same
    tied = order[unsettled] if in_runs else np.sort(order[unsettled])
    order[unsettled] = tied[to_numpy(pc.sort_indices(take(keys, tied)))]
    return order


def _prefixes(keys: Binaries) -> NDArray[np.uint64]:
    """Each key's first seven bytes, then its length up to 8, as a number that orders as the key does."""
    offsets, data = offsets_of(keys), b"".join([bytes_of(keys), bytes(8)])
    windows = np.ndarray(len(data) - 7, ">u8", data, strides=(1,))
    sizes = np.minimum(np.diff(offsets), 8)
    prefixes: NDArray[np.uint64] = windows[offsets[:-1]] & _PREFIX_MASKS[sizes] | sizes.view(np.uint64)
    return prefixes


def differs_from_previous(keys: Binaries, previous: bytes | None = None) -> NDArray[np.bool_]:
    """For each of at least one key, whether it begins a run of equal keys. `previous` came before the first."""
    return np.append(keys[0].as_py() != previous, to_numpy(pc.not_equal(keys[1:], keys[:-1])))


def in_order(keys: Binaries, previous: bytes | None = None) -> bool:
    if previous is not None and keys[0].as_py() < previous:
        return False
    return not to_numpy(pc.less(keys[1:], keys[:-1])).any()
