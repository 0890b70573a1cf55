"""Which files a job ships to its programs, and under what names."""

import glob
from collections.abc import Callable, Iterator
from urllib.parse import unquote

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import SideFile
from airflow_amr.planning.options import Options
from airflow_amr.planning.places import Places
from airflow_amr.planning.properties import Properties
from airflow_amr.storage.filesystems import Storage, is_local


def side_files(storage: Storage, options: Options, properties: Properties, places: Places) -> tuple[SideFile, ...]:
    found = [
        SideFile(url, base_name(url)) for path in options.all("file") for url in _expand(storage, path, places.file_url)
    ]
    for lists, url_of, unpack in (
        (options.all("files"), places.file_url, False),
        (options.all("archives"), places.file_url, True),
        ([*options.all("cacheFile"), properties.get("mapreduce.job.cache.files", "")], places.data_url, False),
        ([*options.all("cacheArchive"), properties.get("mapreduce.job.cache.archives", "")], places.data_url, True),
    ):
        for entry in filter(None, map(str.strip, ",".join(lists).split(","))):
            path, _, link = entry.partition("#")
            found += [SideFile(url, link or base_name(url), unpack) for url in _expand(storage, path, url_of)]

    by_link: dict[str, SideFile] = {}
    for file in found:
        if file.link in ("", ".", "..") or "/" in file.link:
            raise UsageError(f"{file.url} cannot be linked as {file.link!r}. Put a plain file name after a #.")
        if (other := by_link.setdefault(file.link, file)) != file:
            raise UsageError(f"{other.url} and {file.url} would both be named {file.link}. Rename one with #name.")
    return tuple(by_link.values())


def base_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _expand(storage: Storage, path: str, url_of: Callable[[str], str]) -> Iterator[str]:
    """Hadoop reads a side file's name as a URI, and a shell would have expanded its wildcards."""
    url = url_of(path)
    if "%" in path and not storage.exists(url):
        url = url_of(unquote(path))
    if is_local(url) and glob.has_magic(path) and not storage.exists(url):
        yield from sorted(glob.glob(url)) or [url]  # noqa: PTH207
    else:
        yield url
