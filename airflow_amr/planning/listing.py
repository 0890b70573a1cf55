"""The files that a job's inputs name, by the rules of Hadoop's FileInputFormat and its globs."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from airflow_amr.model.errors import UsageError
from airflow_amr.storage.filesystems import LOCAL, Storage, is_local

Entry: TypeAlias = tuple[str, Mapping[str, Any]]
"""A URL, and what its file system says about it."""

_WILDCARD = re.compile(r"[*?\[]")
_INNER_BRACES = re.compile(r"(?<!\\)\{([^{}]*)\}")


def list_files(storage: Storage, pattern: str, *, recursive: bool, skip_folders: bool) -> Iterator[Entry]:
    """Each folder's files come in order of name. A path that exists is never read as a glob."""
    matches = _existing(storage, pattern) or [
        entry for _, entry in sorted({e[0]: e for choice in _choices(pattern) for e in _match(storage, choice)}.items())
    ]
    visible = [entry for entry in matches if not _is_hidden(entry[0])]
    if matches and not visible:
        raise UsageError(f"The input {pattern} is hidden, as every name that starts with _ or . is. Rename it.")
    if not visible:
        raise UsageError(f"The input {pattern} does not exist or matches no file. Check the path.")
    for url, info in visible:
        yield from _files_in(storage, url, recursive, skip_folders) if info["type"] == "directory" else [(url, info)]


def _files_in(storage: Storage, folder: str, recursive: bool, skip_folders: bool) -> Iterator[Entry]:
    for url, info in _children(storage, folder):
        if _is_hidden(url):
            continue
        if info["type"] != "directory":
            yield url, info
        elif recursive:
            yield from _files_in(storage, url, recursive, skip_folders)
        elif not skip_folders:
            raise UsageError(
                f"The input {folder} holds the folder {_name(url)}. Name the files with a glob, "
                "or add -D mapreduce.input.fileinputformat.input.dir.recursive=true."
            )


def _choices(pattern: str) -> Iterator[str]:
    """Expand `{a,b}`."""
    if braces := _INNER_BRACES.search(pattern):
        for choice in braces[1].split(","):
            yield from _choices(pattern[: braces.start()] + choice + pattern[braces.end() :])
    else:
        yield pattern


def _match(storage: Storage, pattern: str) -> list[Entry]:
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
        if fnmatch.fnmatchcase(_name(entry[0]), name)
    ]


def _existing(storage: Storage, url: str) -> list[Entry]:
    filesystem, path = storage.locate(url)
    try:
        return [(url, _through_links(url, filesystem.info(path)))]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _children(storage: Storage, folder: str) -> list[Entry]:
    filesystem, path = storage.locate(folder)
    filesystem.invalidate_cache(path)
    found = {f"{folder.rstrip('/')}/{_name(info['name'])}": info for info in filesystem.ls(path, detail=True)}
    return [(url, _through_links(url, found[url])) for url in sorted(found)]


def _through_links(url: str, info: Mapping[str, Any]) -> Mapping[str, Any]:
    if is_local(url) and info.get("islink") and Path(url).exists():
        return dict(LOCAL.locate(url)[0].info(str(Path(url).resolve())))
    return info


def _name(url: str) -> str:
    return url.rstrip("/").rpartition("/")[2]


def _is_hidden(url: str) -> bool:
    return _name(url).startswith(("_", "."))
