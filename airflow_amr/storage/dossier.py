"""A tar file in which no byte can change unnoticed. Its first member is a signed index, which fixes all the rest.

Any tar program opens one. The reader here parses no tar header but the index's size: it builds the bytes that it
expects, and compares.
"""

import tarfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from airflow_amr.model.errors import MalformedError
from airflow_amr.model.value import Blob
from airflow_amr.storage.blobs import CHUNK_BYTES, write_segments
from airflow_amr.storage.lines import Bytes

INDEX_NAME = "index.json"
MAX_INDEX_BYTES = 64 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)


def _header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.mode = size, 0o600
    return member.tobuf(tarfile.GNU_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def dossier_bytes(index: bytes, members: Iterable[tuple[str, int, Iterable[Bytes]]]) -> Iterator[Bytes]:
    """Each member is its name, its size and its bytes."""
    for name, size, chunks in [(INDEX_NAME, len(index), [index]), *members]:
        yield _header(name, size)
        yield from chunks
        yield _padding(size)
    yield _END


class DossierReader:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        header = stream.read(tarfile.BLOCKSIZE)
        try:
            size = tarfile.TarInfo.frombuf(header, "utf-8", "replace").size
        except tarfile.HeaderError:
            size = -1
        if not 0 <= size <= MAX_INDEX_BYTES or header != _header(INDEX_NAME, size):
            raise MalformedError("it does not begin as an evidence file does")
        self.index = b"".join(self._chunks(INDEX_NAME, size))

    def extract(self, members: Mapping[str, Blob], folder: Path) -> None:
        """Check the rest of the file, and leave each member in `folder` under its digest, never under its name."""
        for name, blob in members.items():
            self._expect(_header(name, blob.size), f"the header of {name}")
            if write_segments(folder, [self._chunks(name, blob.size)]) != (blob,):
                raise MalformedError(f"{name} does not match its digest")
        self._expect(_END, "its end")
        if self._stream.read(1):
            raise MalformedError("something has been added at its end")

    def _chunks(self, name: str, size: int) -> Iterator[bytes]:
        left = size
        while left:
            if not (chunk := self._stream.read(min(left, CHUNK_BYTES))):
                raise MalformedError(f"it is cut short in {name}")
            left -= len(chunk)
            yield chunk
        self._expect(_padding(size), f"the padding after {name}")

    def _expect(self, expected: bytes, what: str) -> None:
        if self._stream.read(len(expected)) != expected:
            raise MalformedError(f"{what} has been changed")
