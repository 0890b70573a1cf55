"""Which files a job ships to its programs, and under what names."""

import glob
from collections.abc import Iterator
from urllib.parse import unquote

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import SideFile
from airflow_amr.planning.options import Options
from airflow_amr.planning.properties import Properties
from airflow_amr.storage.filesystems import exists, is_local, resolve


def side_files(options: Options, properties: Properties, files_base: str, data_base: str) -> tuple[SideFile, ...]:
    found = [SideFile(url, base_name(url)) for path in options.all("file") for url in _expand(path, files_base)]
    for lists, base, unpack in (
        (options.all("files"), files_base, False),
        (options.all("archives"), files_base, True),
        ([*options.all("cacheFile"), properties.get("mapreduce.job.cache.files", "")], data_base, False),
        ([*options.all("cacheArchive"), properties.get("mapreduce.job.cache.archives", "")], data_base, True),
    ):
        for entry in filter(None, map(str.strip, ",".join(lists).split(","))):
            path, _, link = entry.partition("#")
            found += [SideFile(url, link or base_name(url), unpack) for url in _expand(path, base)]

    by_link: dict[str, SideFile] = {}
    for file in found:
        if file.link in ("", ".", "..") or "/" in file.link:
            raise UsageError(f"{file.url} cannot be linked as {file.link!r}. Put a plain file name after a #.")
        if (other := by_link.setdefault(file.link, file)) != file:
            raise UsageError(f"{other.url} and {file.url} would both be named {file.link}. Rename one with #name.")
    return tuple(by_link.values())


def base_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _expand(path: str, base: str) -> Iterator[str]:
    """Hadoop reads a side file's name as a URI, and a shell would have expanded its wildcards."""
    url = resolve(path, base)
    if "%" in path and not exists(url):
        url = resolve(unquote(path), base)
    if is_local(url) and glob.has_magic(path) and not exists(url):
        yield from sorted(glob.glob(resolve(path, glob.escape(base)))) or [url]  # noqa: PTH207
    else:
        yield url
