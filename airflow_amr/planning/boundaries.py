"""The keys at which one reducer's range ends and the next begins, for output that is ordered across its parts."""

import numpy as np
from msgspec.structs import replace

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import KeyRules, Recipe
from airflow_amr.runtime.keys import sort_keys
from airflow_amr.runtime.ordering import stable_order
from airflow_amr.storage.filesystems import Storage
from airflow_amr.storage.lines import binaries, running_total, take

SAMPLE_PROPERTY = "mapreduce.totalorderpartitioner.path"
MAX_SAMPLE_BYTES = 64 << 20


def with_boundaries(storage: Storage, recipe: Recipe, sample_url: str) -> Recipe:
    return replace(
        recipe, keys=replace(recipe.keys, boundaries=_read(storage, sample_url, recipe.keys, recipe.reducers))
    )


def _read(storage: Storage, url: str, rules: KeyRules, reducers: int) -> tuple[bytes, ...]:
    """Evenly spaced keys of a text file that has one on each line. With one fewer than the reducers, all of them."""
    advice = f"Set {SAMPLE_PROPERTY} to a text file with a sample of the keys, one on each line."
    try:
        with storage.open_read(url) as stream:
            data = stream.read(MAX_SAMPLE_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UsageError(f"TotalOrderPartitioner cannot read {url}. {advice}") from error
    if len(data) > MAX_SAMPLE_BYTES or data.startswith(b"SEQ\x06"):
        raise UsageError(f"{url} is a SequenceFile, or is larger than {MAX_SAMPLE_BYTES >> 20} MiB. {advice}")
    # A job that prints bare keys leaves a tab after each.
    sample = [line.removesuffix(b"\t") for line in data.removeprefix(b"\xef\xbb\xbf").splitlines() if line]
    if not sample or reducers < 2:
        return ()
    keys = binaries(running_total(np.array(list(map(len, sample)))), b"".join(sample))
    places = np.maximum(np.arange(1, reducers) * (len(sample) + 1) // reducers - 1, 0)
    return tuple(take(keys, stable_order(sort_keys(keys, rules))[places]).to_pylist())
