"""Orders and compares byte strings in bulk."""

from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.storage.lines import Binaries, Ints, bytes_of, offsets_of, running_total, take, to_numpy

_PREFIX_BYTES = 7
_PREFIX_MASKS = np.array([(2 ** (8 * size) - 1) << (64 - 8 * size) for size in (*range(8), 7)], np.uint64)


def order_by_number(numbers: NDArray[Any], indices: Ints | None = None) -> Ints:
    """The indices that sort 31-bit numbers, ties by index. A plain sort of both is far quicker than a stable one."""
    packed = numbers.astype(np.int64)
    packed <<= 32
    packed |= np.arange(len(packed)) if indices is None else indices
    packed.sort()
    packed &= 0xFFFFFFFF
    return packed


def stable_order(keys: Binaries) -> Ints:
    """The indices that sort `keys` bytewise, ties in their given order.

    Numbers sort several times faster than strings, so strings are compared only where their first bytes tie.
    """
    prefixes = _prefixes(keys)
    order = np.argsort(prefixes)
    prefixes = prefixes[order]
    same = prefixes[1:] == prefixes[:-1]
    if not same.any():
        return order
    order = order_by_number(running_total(~same), order)
    same &= prefixes[1:] & 0xFF > _PREFIX_BYTES  # shorter keys that tie are equal
    unsettled = np.append(same, False) | np.append(False, same)
    tied = order[unsettled]
    order[unsettled] = tied[to_numpy(pc.sort_indices(take(keys, tied)))]
    return order


def partitioned_order(keys: Binaries, partitions: Ints) -> Ints:
    """The indices that sort by partition and then by key, ties in their given order."""
    order = stable_order(keys)
    return order[order_by_number(partitions[order])]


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
