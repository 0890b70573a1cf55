"""Java's `h = 31 * h + code` over many ranges of one array, without a loop over them.

31 has an inverse modulo 2**32. So with S(p) the sum of code[i] / 31**(i + 1) for i < p, a range hashes to
(S(end) - S(start)) * 31**end, and one running sum serves every range, however long.
"""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from airflow_amr.storage.lines import Ints

Hashes: TypeAlias = NDArray[np.uint32]

_BLOCK_BITS = 16
_BLOCK = 1 << _BLOCK_BITS
_MODULUS = 1 << 32
_INVERSE = pow(31, -1, _MODULUS)


def extend_hashes(hashes: Hashes, codes: NDArray[Any], starts: Ints, ends: Ints) -> Hashes:
    """Carry each hash on over its range of `codes`. The ranges ascend and do not overlap."""
    at_starts, at_ends = np.zeros(len(starts), np.uint32), np.zeros(len(ends), np.uint32)
    carried = np.zeros(1, np.uint32)
    for base in range(0, len(codes), _BLOCK):
        block = codes[base : base + _BLOCK].astype(np.uint32)
        block *= _powers(_INVERSE)[: len(block)]
        sums = np.cumsum(block, dtype=np.uint32) * np.uint32(pow(_INVERSE, base + 1, _MODULUS)) + carried
        for positions, found in ((starts, at_starts), (ends, at_ends)):
            low, high = np.searchsorted(positions, (base, base + _BLOCK), "right")
            found[low:high] = sums[positions[low:high] - (base + 1)]
        carried = sums[-1:]
    extended: Hashes = hashes * _power_of_31(ends - starts) + (at_ends - at_starts) * _power_of_31(ends)
    return extended


def _power_of_31(exponents: Ints) -> Hashes:
    # The powers repeat with a period that divides 2**32, so the high half may wrap.
    low, high = exponents & (_BLOCK - 1), (exponents >> _BLOCK_BITS) & (_BLOCK - 1)
    powers: Hashes = _powers(31)[low] * _powers(pow(31, _BLOCK, _MODULUS))[high]
    return powers


@cache
def _powers(base: int) -> Hashes:
    factors = np.full(_BLOCK, base, np.uint32)
    factors[0] = 1
    return np.cumprod(factors, dtype=np.uint32)
