"""Files by URL. A local file's URL is its absolute path."""

import os
from collections.abc import Mapping
from typing import IO, Any

import fsspec
from fsspec import AbstractFileSystem

from airflow_amr.model.errors import UsageError

_options_by_scheme: dict[str, dict[str, Any]] = {}


def configure(options_by_scheme: Mapping[str, Mapping[str, Any]]) -> None:
    """Give this process the options, such as credentials, that file systems are opened with. They are never stored."""
    _options_by_scheme.update({scheme: dict(options) for scheme, options in options_by_scheme.items()})


def scheme_of(url: str) -> str:
    return "file" if url.startswith("/") else url.partition("://")[0]


def is_local(url: str) -> bool:
    return scheme_of(url) == "file"


def resolve(location: str, base: str) -> str:
    """The one URL of a path or URL, taking a relative path from the folder `base`."""
    if location.startswith("file:/"):
        location = "/" + location.removeprefix("file:").lstrip("/")
    if location.startswith("/"):
        return os.path.normpath(location)
    if "://" not in location:
        return resolve(f"{base}/{location}", base)
    scheme, _, rest = location.partition("://")
    authority, _, path = rest.partition("/")
    return f"{scheme}://{authority}{os.path.normpath('/' + path)}"


def locate(url: str) -> tuple[AbstractFileSystem, str]:
    """The file system that holds `url`, and the path within it."""
    if is_local(url):
        return fsspec.filesystem("file"), url
    try:
        filesystem, path = fsspec.url_to_fs(url, **_options_by_scheme.get(scheme_of(url), {}))
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {url}: {error}") from error
    return filesystem, path


def open_read(url: str) -> IO[bytes]:
    filesystem, path = locate(url)
    stream: IO[bytes] = filesystem.open(path, "rb")
    return stream


def open_write(url: str) -> IO[bytes]:
    filesystem, path = locate(url)
    stream: IO[bytes] = filesystem.open(path, "wb")
    return stream


def exists(url: str) -> bool:
    filesystem, path = locate(url)
    return bool(filesystem.exists(path))


def make_folder(url: str, mode: int | None = None) -> None:
    """Make a folder and its parents. `mode` applies to the folder itself, on file systems that have modes."""
    filesystem, path = locate(url)
    filesystem.makedirs(path, exist_ok=True)
    if mode is not None and hasattr(filesystem, "chmod"):
        filesystem.chmod(path, mode)


def list_names(url: str) -> list[str]:
    """The names in a folder, sorted. None if it does not exist."""
    filesystem, path = locate(url)
    try:
        return sorted(name.rstrip("/").rpartition("/")[2] for name in filesystem.ls(path, detail=False))
    except FileNotFoundError:
        return []


def rename(source: str, target: str) -> None:
    """Move a file or folder in one step, within one file system. A folder's target must not exist."""
    filesystem, path = locate(source)
    if is_local(source):
        os.replace(source, target)  # noqa: PTH105
    else:
        filesystem.mv(path, locate(target)[1])


def remove(url: str) -> None:
    """Delete a file or a whole folder, if it is there. The name is never read as a pattern."""
    filesystem, path = locate(url)
    if filesystem.exists(path):
        filesystem.rm(path, recursive=True)


def stamp(info: Mapping[str, Any]) -> str:
    """From a file system's `info`, something that changes when the file does."""
    return str(
        next(
            (info[key] for key in ("ETag", "etag", "mtime", "modification_time", "modificationTime") if key in info), ""
        )
    )
