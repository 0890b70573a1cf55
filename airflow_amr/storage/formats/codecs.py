"""Compression, chosen by a file's extension as Hadoop chooses it."""

import bz2
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import pyarrow as pa

from airflow_amr.model.errors import UsageError
from airflow_amr.storage.filesystems import open_read
from airflow_amr.storage.lines import Bytes


class Compressor(Protocol):
    def compress(self, data: Bytes, /) -> bytes: ...

    def flush(self) -> bytes: ...


class _ZstdFrames:
    """One frame for each batch. Readers take frames that follow each other as one stream."""

    def __init__(self) -> None:
        self._is_empty = True

    def compress(self, data: Bytes, /) -> bytes:
        self._is_empty = False
        frame: bytes = pa.compress(data, "zstd", asbytes=True)
        return frame

    def flush(self) -> bytes:
        return self.compress(b"") if self._is_empty else b""


class Codec(NamedTuple):
    suffix: str
    arrow_name: str
    compressor: Callable[[], Compressor]


CODECS = {
    "gzip": Codec(".gz", "gzip", lambda: zlib.compressobj(wbits=31)),
    # Arrow's gzip reader takes the zlib wrapper too.
    "deflate": Codec(".deflate", "gzip", zlib.compressobj),
    "bzip2": Codec(".bz2", "bz2", bz2.BZ2Compressor),
    "zstd": Codec(".zst", "zstd", _ZstdFrames),
}
_UNSUPPORTED_SUFFIXES = (".snappy", ".lz4", ".lzo", ".lzo_deflate")


def codec_of(url: str) -> Codec | None:
    if url.endswith(_UNSUPPORTED_SUFFIXES):
        raise UsageError(
            f"{url} is compressed with {url.rpartition('.')[2]}, which is not supported. "
            f"Compress it with one of {', '.join(CODECS)}."
        )
    return next((codec for codec in CODECS.values() if url.endswith(codec.suffix)), None)


def read_chunks(url: str, start: int, chunk_bytes: int) -> Iterator[bytes]:
    """A file's content from `start` on, both counted after decompression."""
    codec = codec_of(url)
    with open_read(url) as stream:
        if codec is None:
            stream.seek(start)
            yield from iter(lambda: stream.read(chunk_bytes), b"")
            return
        try:
            content = pa.CompressedInputStream(stream, codec.arrow_name)
            while start and (skipped := content.read_buffer(min(start, 1 << 22)).size):
                start -= skipped
            yield from iter(lambda: content.read(chunk_bytes), b"")
        except OSError as error:
            if not str(error).lower().startswith(("truncated", "zlib", "bz2", "zstd")):
                raise
            raise UsageError(
                f"{url} is truncated, damaged or not a {codec.suffix} file ({str(error).strip()}). "
                "Copy it again from its source, or leave it out."
            ) from error
