"""The records of a text file, by the rules of Hadoop's LineRecordReader.

A record's id is the offset of its first byte. It belongs to the split in which the delimiter before it begins, and
the first record belongs to the first split. The default delimiter is a line end, of which the last byte counts.
"""

import itertools
from codecs import BOM_UTF8
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import Split
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.formats.base import Records
from airflow_amr.storage.formats.codecs import codec_of, read_chunks
from airflow_amr.storage.lines import (
    MAX_LINE_BYTES,
    Ints,
    Lines,
    binaries,
    cut_lines,
    offsets_of,
    running_total,
    scalar,
    take,
    whole_lines,
)

_READ_AHEAD_BYTES = 4096


def read_split(
    storage: Storage,
    split: Split,
    resume_at: int | None,
    batch_bytes: int,
    delimiter: bytes,
    max_bytes: int,
    keep_bom: bool,
) -> Iterator[Records]:
    """Records of `max_bytes` or more, delimiter included, are left out unless it is 0."""
    url, width = split.file.url, len(delimiter) or 1
    first_id = split.start + width if split.start else 0
    last_id = split.start + split.length + width - 1
    if codec_of(url):
        last_id = np.iinfo(np.int64).max
    else:
        batch_bytes = min(batch_bytes, split.length + _READ_AHEAD_BYTES)
    if resume_at is None:
        position = _clear_of_delimiters(storage, url, split.start, delimiter)
    else:
        position = first_id = resume_at

    chunks = read_chunks(storage, url, position, max(batch_bytes, len(BOM_UTF8)))
    head = next(chunks, b"")
    has_bom = position == 0 and not keep_bom and head.startswith(BOM_UTF8)
    if has_bom:
        head, position = head[len(BOM_UTF8) :], len(BOM_UTF8)
    chunks = itertools.chain([head], chunks)
    cut = _cut_at(delimiter, chunks, url) if delimiter else map(cut_lines, whole_lines(chunks, url))

    for lines, offsets in cut:
        offsets = offsets + position
        position = int(offsets[-1])
        if has_bom:
            offsets[0], has_bom = 0, False
        low, high = np.searchsorted(offsets[:-1], first_id), np.searchsorted(offsets[:-1], last_id, "right")
        records = Records(offsets[low:high], lines[low:high])
        if max_bytes:
            short = np.flatnonzero(np.diff(offsets)[low:high] < max_bytes)
            records = Records(records.ids[short], take(records.lines, short))
        if len(records.ids):
            yield records
        if position > last_id:
            return


def _clear_of_delimiters(storage: Storage, url: str, position: int, delimiter: bytes) -> int:
    """Step back until no delimiter lies across `position`, as two blank lines would in a run of them.

    A search from there finds the same delimiters as one from the start of the file.
    """
    reach = len(delimiter) - 1
    while position and reach > 0:
        start = max(position - _READ_AHEAD_BYTES, 0)
        window = next(read_chunks(storage, url, start, position - start + reach), b"")
        while position - reach >= start or not start:
            at = position - start
            found = window.find(delimiter, max(at - reach, 0), at + reach)
            if found < 0 or not position:
                return position
            position = start + found
    return position


def _cut_at(delimiter: bytes, chunks: Iterator[bytes], url: str) -> Iterator[tuple[Lines, Ints]]:
    """Like `cut_lines` over `whole_lines`, for a delimiter of the user's. A record may then hold line ends."""
    held = bytearray()
    for chunk in chunks:
        searched = max(len(held) - len(delimiter) + 1, 0)
        held += chunk
        if held.find(delimiter, searched) >= 0:
            whole = binaries(np.array([0, len(held)]), bytes(held))
            pieces = pc.split_pattern(whole, delimiter).values[:-1]
            offsets = running_total(np.diff(offsets_of(pieces)) + len(delimiter))
            yield pc.binary_join_element_wise(pieces, scalar(b"\n"), scalar(b"")), offsets
            del held[: offsets[-1]]
        if len(held) > MAX_LINE_BYTES:
            raise UsageError(
                f"A record of {url} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
                "Check that textinputformat.record.delimiter is the one that the file uses."
            )
    if held:
        yield binaries(np.array([0, len(held) + 1]), bytes(held + b"\n")), np.array([0, len(held)])
