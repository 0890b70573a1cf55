"""Lists a job's input files and divides them among map tasks, by the rules of Hadoop's FileInputFormat on YARN."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import InputFile, Split
from airflow_amr.model.recipe import Request
from airflow_amr.planning.properties import Properties
from airflow_amr.storage.filesystems import LOCAL, Storage, base_name, is_local, stamp
from airflow_amr.storage.formats import input_format

_DEFAULT_BLOCK_BYTES = 32 << 20
_MAX_MAPS = 100_000
_INPUT = "mapreduce.input.fileinputformat."
_REMOTE_READERS = 16

_Entry: TypeAlias = tuple[str, Mapping[str, Any]]
"""A URL, and what its file system says about it."""

_WILDCARD = re.compile(r"[*?\[]")
_INNER_BRACES = re.compile(r"(?<!\\)\{([^{}]*)\}")


def plan_splits(storage: Storage, request: Request) -> list[Split]:
    """One split for each map task, in task order: longest first, and then as listed."""
    properties = Properties(request.properties)
    reader = input_format(storage, request.recipe.input_format)
    try:
        entries = _list_inputs(storage, request, properties)
        maps = max(properties.number("mapreduce.job.maps", 2), 1)
        _refuse_too_many(maps)
        share = sum(info["size"] for _, info in entries) // maps
        least = max(properties.number(_INPUT + "split.minsize", 1), 1)

        def divide(entry: _Entry) -> list[Split]:
            url, info = entry
            block = info.get("block_size") or info.get("blockSize") or _DEFAULT_BLOCK_BYTES
            return reader.splits(InputFile(url, info["size"], stamp(info)), max(least, min(share, block)))

        # A format looks at the start of each file, which is a round trip unless the file is local.
        with ThreadPoolExecutor(_REMOTE_READERS) as pool:
            each = map if all(map(is_local, request.inputs)) else pool.map
            splits = [split for of_file in each(divide, entries) for split in of_file]
    except PermissionError as error:
        raise UsageError(f"Cannot read the input: {error}. Grant access to it, or leave it out.") from error
    _refuse_too_many(len(splits))
    return sorted(splits, key=lambda split: -split.length)


def _list_inputs(storage: Storage, request: Request, properties: Properties) -> list[_Entry]:
    recursive = properties.flag(_INPUT + "input.dir.recursive", False)
    skip_folders = properties.flag(_INPUT + "input.dir.nonrecursive.ignore.subdirs", False)
    entries = [
        entry
        for pattern in request.inputs
        for entry in _list_files(storage, pattern, recursive=recursive, skip_folders=skip_folders)
    ]
    for url, info in entries:
        if info["type"] != "file":
            raise UsageError(
                f"The input {url} is a pipe, a device or a broken link. An audit reads its input again, "
                "so save the data in a file."
            )
    return entries


def _refuse_too_many(maps: int) -> None:
    if maps > _MAX_MAPS:
        raise UsageError(
            f"The job would have {maps:,} map tasks, and the limit is {_MAX_MAPS:,}. "
            f"Ask for fewer, join small files, or make splits larger with `-D {_INPUT}split.minsize=BYTES`."
        )


def _list_files(storage: Storage, pattern: str, *, recursive: bool, skip_folders: bool) -> Iterator[_Entry]:
    """Each folder's files come in order of name. A path that exists is never read as a glob."""
    matches = _existing(storage, pattern) or [
        entry for _, entry in sorted({e[0]: e for choice in _choices(pattern) for e in _match(storage, choice)}.items())
    ]
    visible = [entry for entry in matches if not _is_hidden(entry[0])]
    if matches and not visible:
        raise UsageError(f"The input {pattern} is hidden, because its name starts with _ or a dot. Rename it.")
    if not visible:
        raise UsageError(f"The input {pattern} does not exist or matches no file. Check the path.")
    for url, info in visible:
        yield from _files_in(storage, url, recursive, skip_folders) if info["type"] == "directory" else [(url, info)]


def _files_in(storage: Storage, folder: str, recursive: bool, skip_folders: bool) -> Iterator[_Entry]:
    for url, info in _children(storage, folder):
        if _is_hidden(url):
            continue
        if info["type"] != "directory":
            yield url, info
        elif recursive:
            yield from _files_in(storage, url, recursive, skip_folders)
        elif not skip_folders:
            raise UsageError(
                f"The input {folder} holds the folder {base_name(url)}. Name the files with a glob, "
                "or add `-D mapreduce.input.fileinputformat.input.dir.recursive=true`."
            )


def _choices(pattern: str) -> Iterator[str]:
    """Expand `{a,b}`."""
    if braces := _INNER_BRACES.search(pattern):
        for choice in braces[1].split(","):
            yield from _choices(pattern[: braces.start()] + choice + pattern[braces.end() :])
    else:
        yield pattern


def _match(storage: Storage, pattern: str) -> list[_Entry]:
    if not _WILDCARD.search(re.sub(r"\\.", "", pattern)):
        return _existing(storage, re.sub(r"\\(.)", r"\1", pattern))
    parent, _, name = pattern.rpartition("/")
    folders = [
        url for url, info in _existing(storage, parent or "/") or _match(storage, parent) if info["type"] == "directory"
    ]
    # fnmatch escapes with brackets, and negates only with `!`.
    name = re.sub(r"\\([*?\[])|\\(.)|\[\^", lambda found: f"[{found[1]}]" if found[1] else found[2] or "[!", name)
    return [
        entry
        for folder in folders
        for entry in _children(storage, folder)
        if fnmatch.fnmatchcase(base_name(entry[0]), name)
    ]


def _existing(storage: Storage, url: str) -> list[_Entry]:
    filesystem, path = storage.locate(url)
    try:
        return [(url, _through_links(url, filesystem.info(path)))]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _children(storage: Storage, folder: str) -> list[_Entry]:
    filesystem, path = storage.locate(folder)
    filesystem.invalidate_cache(path)
    found = {f"{folder.rstrip('/')}/{base_name(info['name'])}": info for info in filesystem.ls(path, detail=True)}
    return [(url, _through_links(url, found[url])) for url in sorted(found)]


def _through_links(url: str, info: Mapping[str, Any]) -> Mapping[str, Any]:
    if is_local(url) and info.get("islink") and Path(url).exists():
        return dict(LOCAL.locate(url)[0].info(str(Path(url).resolve())))
    return info


def _is_hidden(url: str) -> bool:
    return base_name(url).startswith(("_", "."))
