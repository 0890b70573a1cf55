"""Writes a trace's records as files that a job can be run on again."""

import os
import posixpath
import shutil
from pathlib import Path

from airflow_amr.model.errors import UsageError
from airflow_amr.provenance.answer import File, Hit, Trace
from airflow_amr.provenance.runs import Reach
from airflow_amr.storage.filesystems import LOCAL, split_origin
from airflow_amr.storage.formats import input_format
from airflow_amr.storage.formats.codecs import codec_of
from airflow_amr.storage.formats.text import TextInput
from airflow_amr.storage.lines import bytes_of, join, scalar


def export(answer: Trace, folder: str | os.PathLike[str]) -> list[Path]:
    """Each file's records and headers, uncompressed, under its own name and as much of its path as tells it apart."""
    folder = Path(folder)
    if (was_there := folder.exists()) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is there already. Export to a new or empty folder.")
    paths = [split_origin(hit.file.url)[1] for hit in answer.hits]
    common = posixpath.commonpath([posixpath.dirname(path) for path in paths] or ["/"])
    folder.mkdir(parents=True, exist_ok=True)
    written: list[Path] = []
    try:
        for (file, reach), path in zip(answer.hits, paths, strict=True):
            target = folder / _as_text(file, posixpath.relpath(path, common))
            target.parent.mkdir(parents=True, exist_ok=True)
            written.append(target.with_name(f"{len(written)}-{target.name}") if target.exists() else target)
            headers = [header.reach for header in answer.headers if header.file.url == file.url]
            _write(Hit(file, Reach.union([reach, *headers])), written[-1])
    except BaseException:
        for made in folder.iterdir():  # the folder itself may be the user's, or their working directory
            (shutil.rmtree if made.is_dir() else os.unlink)(made)
        if not was_there:
            folder.rmdir()
        raise
    return written


def _as_text(file: File, name: str) -> str:
    if not isinstance(input_format(LOCAL, file.paged.format), TextInput):
        return f"{name}.txt"
    codec = codec_of(name)
    return name.removesuffix(codec.suffix) if codec else name


def _write(hit: Hit, target: Path) -> None:
    delimiter = os.fsencode(hit.file.paged.format.options.get("delimiter") or "\n")
    with target.open("wb") as stream:
        for _, found in Trace([hit]).found():
            if found.texts is None:
                raise UsageError(f"{hit.file.url} has changed since its job ran, so nothing was exported. Restore it.")
            stream.write(bytes_of(join(found.texts, delimiter, scalar(b""))))
