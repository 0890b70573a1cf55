"""Numbers, paths and records as a person reads them."""

import re
from os.path import commonprefix


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def tail(text: str, length: int) -> str:
    """Paths differ at their ends."""
    return text if len(text) <= length else "…" + text[1 - length :]


def last_names(path: str) -> str:
    return "/".join(path.split("/")[-2:])


def text_of(record: bytes) -> str:
    """Bytes that are not UTF-8 are spelt out, so that two records that differ never look alike."""
    return record.decode(errors="backslashreplace")


def contrast(text: str, other: str) -> tuple[str, str, str]:
    """The text in three parts, of which only the middle one differs from the other text."""
    start = _shared_length(text, other)
    end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
    return text[:start], text[start:end], text[end:]


def _shared_length(text: str, other: str) -> int:
    return len(commonprefix([text, other]))  # noqa: RUF071


def pieces(text: str, wanted: str) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether it is what was searched for."""
    split = re.split(f"({re.escape(wanted)})", text, flags=re.IGNORECASE) if wanted else [text]
    return [(piece, index % 2 == 1) for index, piece in enumerate(split)]
