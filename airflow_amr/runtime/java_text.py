"""Text and numbers as Java reads and prints them, in bulk."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_amr.runtime.fields import concatenate, cut_out, select, sizes_of
from airflow_amr.storage.lines import Binaries, bytes_of, offsets_of, scalar, split_at_lf, to_arrow, to_numpy

# Java replaces an encoded surrogate with one U+FFFD, and Python with one for each byte.
_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]?")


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
