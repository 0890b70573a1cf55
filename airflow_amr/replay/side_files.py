"""Gives a confined replay a copy of the side files that it could not even read where they are.

To read a database in WAL mode, SQLite creates two files beside it, wherever a link to it leads. A worker may do that in
its unpacked bundle, and a replay may not.
"""

import shutil
from functools import lru_cache
from pathlib import Path

_SQLITE, _WAL_MODE = b"SQLite format 3\0", b"\2\2"
_LEAST_PAGE_BYTES = 512


def readable_in(folder: Path, files: Path) -> Path:
    """The unpacked bundle itself or, if it holds such a database, a copy inside the replay's folder."""
    if not (holders := _holding_a_database(files)):
        return files
    copy = folder / "files"
    copy.mkdir()
    for entry in files.iterdir():
        if not entry.is_dir():  # a script may look for the database beside its own real path
            shutil.copy2(entry, copy)
        elif entry in holders:
            shutil.copytree(entry, copy / entry.name, symlinks=True)
        else:
            (copy / entry.name).symlink_to(entry)
    return copy


@lru_cache(maxsize=64)  # an unpacked bundle never changes
def _holding_a_database(files: Path) -> frozenset[Path]:
    return frozenset(entry for entry in files.iterdir() if any(map(_is_in_wal_mode, (entry, *entry.rglob("*")))))


def _is_in_wal_mode(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size % _LEAST_PAGE_BYTES:
        return False
    with path.open("rb") as stream:
        header = stream.read(20)
    return header.startswith(_SQLITE) and header[18:] == _WAL_MODE
