"""Java's hashes, strings and number formats, over whole arrays."""

import re
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.support.byte_strings import (
    Binaries,
    Ints,
    bytes_of,
    concatenate,
    cut_out,
    offsets_of,
    scalar,
    select,
    sizes_of,
    split_at_lf,
    to_arrow,
    to_numpy,
)

Hashes: TypeAlias = NDArray[np.uint32]

_BLOCK_BITS = 16
_BLOCK = 1 << _BLOCK_BITS
_MODULUS = 1 << 32
_INVERSE = pow(31, -1, _MODULUS)

# Java replaces an encoded surrogate with one U+FFFD, and Python with one for each byte.
_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]?")


def extend_hashes(hashes: Hashes, codes: NDArray[Any], starts: Ints, ends: Ints) -> Hashes:
    """Carry each hash on over its range of `codes`, by `h = 31 * h + code`. The ranges ascend and do not overlap.

    31 has an inverse modulo 2**32. So with S(p) the sum of code[i] / 31**(i + 1) for i < p, a range hashes to
    (S(end) - S(start)) * 31**end, and one running sum serves every range, however long.
    """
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


def decode_lines(array: Binaries) -> str:
    """The elements, which hold no LF, each followed by one."""
    return _SURROGATE.sub(b"\xff", bytes_of(concatenate(array, b"\n"))).decode(errors="replace")


def as_valid_utf8(array: Binaries) -> Binaries:
    """What becomes of bytes that pass through a Java string."""
    if np.frombuffer(bytes_of(array), np.int8).min(initial=0) >= 0:
        return array
    lines = split_at_lf(decode_lines(array).encode())
    return cut_out(lines, offsets_of(lines)[:-1], offsets_of(lines)[1:] - 1)


def format_numbers(numbers: NDArray[np.generic]) -> Binaries:
    return to_arrow(numbers).cast(pa.large_string()).cast(pa.large_binary())


def format_doubles(numbers: NDArray[Any]) -> Binaries:
    """As Double.toString does: `5.0`, `0.001`, `1.0E7`, `1.5E-4`."""
    sizes = np.abs(np.nan_to_num(numbers))
    shortest = format_numbers(sizes)
    pattern = r"(?P<whole>\d+)\.?(?P<fraction>\d*)(?:e\+?(?P<power>-?\d+))?"
    whole, fraction, power = pc.extract_regex(shortest, pattern).flatten()
    digits = pc.replace_substring_regex(concatenate(whole, fraction), r"\A0+", b"")
    powers = to_numpy(select(sizes_of(power) > 0, power, scalar(b"0")).cast(pa.int64()))
    exponents = sizes_of(digits) - sizes_of(fraction) - 1 + powers
    mantissas = pc.replace_substring_regex(concatenate(digits, b"0"), r"\A(\d)(\d+?)0*\z", rb"\1.\2")

    plain = concatenate(whole, b".", select(sizes_of(fraction) > 0, fraction, scalar(b"0")))
    is_plain = (sizes == 0) | ((sizes >= 1e-3) & (sizes < 1e7))
    text = select(is_plain, plain, concatenate(mantissas, b"E", format_numbers(exponents)))
    text = select(np.isinf(numbers), scalar(b"Infinity"), text)
    return select(np.isnan(numbers), scalar(b"NaN"), select(np.signbit(numbers), concatenate(b"-", text), text))
