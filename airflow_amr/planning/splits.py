"""Dividing a job's input among map tasks, as Hadoop does on YARN."""

from concurrent.futures import ThreadPoolExecutor

from airflow_amr.model.errors import UsageError
from airflow_amr.model.job import InputFile, Split
from airflow_amr.model.recipe import Request
from airflow_amr.planning.listing import Entry, list_files
from airflow_amr.planning.properties import Properties
from airflow_amr.storage.filesystems import Storage, is_local, stamp
from airflow_amr.storage.formats import input_format

DEFAULT_BLOCK_BYTES = 32 << 20
MAX_MAPS = 100_000
_INPUT = "mapreduce.input.fileinputformat."
_REMOTE_READERS = 16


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

        def divide(entry: Entry) -> list[Split]:
            url, info = entry
            block = info.get("block_size") or info.get("blockSize") or DEFAULT_BLOCK_BYTES
            return reader.splits(InputFile(url, info["size"], stamp(info)), max(least, min(share, block)))

        # A format looks at the start of each file, which is a round trip unless the file is local.
        with ThreadPoolExecutor(_REMOTE_READERS) as pool:
            each = map if all(map(is_local, request.inputs)) else pool.map
            splits = [split for of_file in each(divide, entries) for split in of_file]
    except PermissionError as error:
        raise UsageError(f"Cannot read the input: {error}. Grant access to it, or leave it out.") from error
    _refuse_too_many(len(splits))
    return sorted(splits, key=lambda split: -split.length)


def _list_inputs(storage: Storage, request: Request, properties: Properties) -> list[Entry]:
    recursive = properties.flag(_INPUT + "input.dir.recursive", False)
    skip_folders = properties.flag(_INPUT + "input.dir.nonrecursive.ignore.subdirs", False)
    entries = [
        entry
        for pattern in request.inputs
        for entry in list_files(storage, pattern, recursive=recursive, skip_folders=skip_folders)
    ]
    for url, info in entries:
        if info["type"] != "file":
            raise UsageError(
                f"The input {url} is a pipe, a device or a broken link. An audit reads its input again, "
                "so save the data in a file."
            )
    return entries


def _refuse_too_many(maps: int) -> None:
    if maps > MAX_MAPS:
        raise UsageError(
            f"The job would have {maps:,} map tasks, and the limit is {MAX_MAPS:,}. "
            f"Ask for fewer, join small files, or raise {_INPUT}split.minsize."
        )
