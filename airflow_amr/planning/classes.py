"""The Java classes that a command may name. Any other is refused by name."""

import re
from collections.abc import Mapping
from typing import Literal, TypeVar

from airflow_amr.model.errors import UsageError

Meaning = TypeVar("Meaning")

_MAPRED = "org.apache.hadoop.mapred."
_LIB = _MAPRED + "lib."
_COMPRESS = "org.apache.hadoop.io.compress."

INPUT_FORMATS = {
    _MAPRED + "TextInputFormat": "text",
    _MAPRED + "KeyValueTextInputFormat": "key-value-text",
    _LIB + "NLineInputFormat": "n-line",
}
OUTPUT_FORMATS = {_MAPRED + "TextOutputFormat": "text"}
PARTITIONERS: dict[str, Literal["hash", "key-field", "range"]] = {
    _LIB + "HashPartitioner": "hash",
    _LIB + "KeyFieldBasedPartitioner": "key-field",
    _LIB + "TotalOrderPartitioner": "range",
}
COMPARATORS = {
    "org.apache.hadoop.io.Text$Comparator": False,
    _LIB + "KeyFieldBasedComparator": True,
    "org.apache.hadoop.mapreduce.lib.partition.KeyFieldBasedComparator": True,
}
CODECS = {
    _COMPRESS + "DefaultCodec": "deflate",
    _COMPRESS + "DeflateCodec": "deflate",
    _COMPRESS + "GzipCodec": "gzip",
    _COMPRESS + "BZip2Codec": "bzip2",
    _COMPRESS + "ZStandardCodec": "zstd",
}
MAPPERS = {_LIB + "IdentityMapper": "identity"}
COMBINERS = {_LIB + "IdentityReducer": "identity"}
REDUCERS = {**COMBINERS, _LIB + "aggregate.ValueAggregatorReducer": "aggregate"}


def looks_like_class(text: str) -> bool:
    """`com.example.Mapper` does. `mapper.py` and `count.R` do not."""
    return re.fullmatch(r"(?:[a-z_]\w*\.)+[A-Z][\w$]*[a-z][\w$]*", text) is not None


def meaning_of(name: str, supported: Mapping[str, Meaning], place: str) -> Meaning:
    for full_name, meaning in supported.items():
        if name.strip() in (full_name, full_name.rpartition(".")[2]):
            return meaning
    raise UsageError(f"{refusal(place, name)} The supported classes are {', '.join(supported)}.")


def refusal(place: str, name: str) -> str:
    return f"{place} names the Java class {name}, which is not supported, because no Java runs in a task."
