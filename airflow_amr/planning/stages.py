"""From a command's options and properties to a job's programs, its formats and its rules for keys.

The tables list the Java classes that a command may name. Any other is refused by name.
"""

import os
import re
from collections.abc import Collection, Mapping
from typing import Literal, TypeVar

import msgspec

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import OWN_PYTHON, Format, KeyField, KeyRules, Program
from airflow_amr.planning.credentials import Credentials
from airflow_amr.planning.options import Options, program_words
from airflow_amr.planning.properties import Properties, stage_variables
from airflow_amr.runtime.builtins import FIELD_MARK
from airflow_amr.storage.filesystems import base_name

_Meaning = TypeVar("_Meaning")

_MAPRED = "org.apache.hadoop.mapred."
_LIB = _MAPRED + "lib."
_COMPRESS = "org.apache.hadoop.io.compress."

_INPUT_FORMATS = {
    _MAPRED + "TextInputFormat": "text",
    _MAPRED + "KeyValueTextInputFormat": "key-value-text",
    _LIB + "NLineInputFormat": "n-line",
}
_OUTPUT_FORMATS = {_MAPRED + "TextOutputFormat": "text"}
_PARTITIONERS: dict[str, Literal["hash", "key-field", "range"]] = {
    _LIB + "HashPartitioner": "hash",
    _LIB + "KeyFieldBasedPartitioner": "key-field",
    _LIB + "TotalOrderPartitioner": "range",
}
_COMPARATORS = {
    "org.apache.hadoop.io.Text$Comparator": False,
    _LIB + "KeyFieldBasedComparator": True,
    "org.apache.hadoop.mapreduce.lib.partition.KeyFieldBasedComparator": True,
}
_CODECS = {
    _COMPRESS + "DefaultCodec": "deflate",
    _COMPRESS + "DeflateCodec": "deflate",
    _COMPRESS + "GzipCodec": "gzip",
    _COMPRESS + "BZip2Codec": "bzip2",
    _COMPRESS + "ZStandardCodec": "zstd",
}
_MAPPERS = {_LIB + "IdentityMapper": "identity"}
_COMBINERS = {_LIB + "IdentityReducer": "identity"}
_REDUCERS = {**_COMBINERS, _LIB + "aggregate.ValueAggregatorReducer": "aggregate"}

_CODEC = "mapreduce.output.fileoutputformat.compress.codec"
_KEY_VALUE_SEPARATOR = "mapreduce.input.keyvaluelinerecordreader.key.value.separator"
_TEXT_FORMATS = frozenset(_INPUT_FORMATS.values())

_COMPARATOR = "mapreduce.job.output.key.comparator.class"
_SORT_OPTIONS = "mapreduce.partition.keycomparator.options"
_PARTITION_OPTIONS = "mapreduce.partition.keypartitioner.options"
_PARTITION_FIELDS = "num.key.fields.for.partition"
_SEPARATOR = "mapreduce.map.output.key.field.separator"
_SPEC = re.compile(r"([1-9]\d{0,8})(?:\.([1-9]\d{0,8}))?([nr]*)(?:,(\d{1,9})(?:\.(\d{1,9}))?([nr]*))?", re.ASCII)


class Stages:
    def __init__(
        self, options: Options, properties: Properties, links: Collection[str], credentials: Credentials
    ) -> None:
        self._options, self._properties, self._links, self._credentials = options, properties, links, credentials

    @property
    def keys_are_offsets(self) -> bool:
        return self._mapper == "identity" and self._format_name in ("text", "n-line")

    @property
    def part_separator(self) -> bytes:
        last = "reduce" if self.reducers else "map"
        is_command = (self._reducer if self.reducers else self._mapper) is None
        if is_command and self._wire_format(f"stream.{last}.output") == "keyonlytext":
            return b""
        return self._separator("mapreduce.output.textoutputformat.separator")

    @property
    def reducers(self) -> int:
        if self._options.one("reducer") == "NONE":
            return 0
        if (count := self._options.one("numReduceTasks")) is not None:
            return Properties({"-numReduceTasks": count}).number("-numReduceTasks", 1)
        return self._properties.number("mapreduce.job.reduces", 1)

    def mapper(self) -> Program:
        if self._mapper is None:
            return self._command("mapper", "map")
        separator = os.fsencode(self._identity_separator)
        return Program((), separator, separator)

    def combiner(self) -> Program | None:
        if self._reducer == "aggregate" or self._built_in("combiner", _COMBINERS):
            return None
        return self._command("combiner", "reduce")

    def reducer(self) -> Program:
        if self._reducer is None:
            return self._command("reducer", "reduce")
        if self._reducer == "aggregate":
            return Program((OWN_PYTHON, "-P", "-m", "airflow_amr.runtime.builtins.aggregate"), FIELD_MARK, FIELD_MARK)
        # Wherever this separator cuts a line, joining the halves with it gives the same line.
        separator = self.part_separator or b"\t"
        return Program((), separator, separator)

    def input_format(self) -> Format:
        name, properties = self._format_name, self._properties
        if name not in _TEXT_FORMATS:
            return Format(name, self._own_options("amr.input."))
        options = {}
        if self._mapper == "identity":
            options["key_separator"] = self._identity_separator
        elif not properties.flag("stream.map.input.ignoreKey", name == "text"):
            options["key_separator"] = properties.separator("stream.map.input.field.separator")
        if name == "text" and (delimiter := properties.get("textinputformat.record.delimiter")):
            if self._mapper == "identity":
                raise UsageError(
                    "With textinputformat.record.delimiter a record may hold line ends, which the identity mapper "
                    "cannot pass on. Add `-mapper cat`."
                )
            options["delimiter"] = delimiter
        if name == "key-value-text":
            options["cut_at"] = properties.separator(_KEY_VALUE_SEPARATOR)
        if name == "n-line":
            options["lines_per_split"] = str(properties.number("mapreduce.input.lineinputformat.linespermap", 1, 1))
        if longest := properties.number("mapreduce.input.linerecordreader.line.maxlength", 0):
            options["max_line_bytes"] = str(longest)
        return Format(name, options)

    def output_format(self) -> Format:
        name = _named_format(self._options, "outputformat", _OUTPUT_FORMATS)
        options = {} if name == "text" else self._own_options("amr.output.")
        if self._properties.flag("mapreduce.output.fileoutputformat.compress", False):
            options["codec"] = _meaning_of(self._properties.get(_CODEC, "DefaultCodec"), _CODECS, _CODEC)
        return Format(name, options)

    @property
    def _format_name(self) -> str:
        return _named_format(self._options, "inputformat", _INPUT_FORMATS)

    @property
    def _mapper(self) -> str | None:
        return self._built_in("mapper", _MAPPERS)

    @property
    def _reducer(self) -> str | None:
        text = self._options.one("reducer") or ""
        if text == "NONE" or not self.reducers:
            return "identity"
        return "aggregate" if text.lower() == "aggregate" else self._built_in("reducer", _REDUCERS)

    @property
    def _identity_separator(self) -> str:
        """A separator that no key holds, so that cutting at the first one gives the format's key back."""
        return self._properties.separator(_KEY_VALUE_SEPARATOR)[0] if self._format_name == "key-value-text" else "\t"

    def _built_in(self, option: str, supported: Mapping[str, str]) -> str | None:
        """What stands in for a Java class or an option left out. None for a command."""
        text = self._options.one(option)
        if text is None:
            return "identity"
        if _looks_like_class(text) and text not in self._links:
            return _meaning_of(text, supported, f"-{option}")
        return None

    def _command(self, option: str, side: str) -> Program:
        argv = program_words(self._options.one(option) or "")
        if not argv:
            raise UsageError(f"-{option} is empty. Give a command, or leave the option out.")
        if argv[0] in self._options.all("file"):
            argv = (base_name(argv[0]), *argv[1:])
        if self._wire_format(f"stream.{side}.input") != "text":
            raise UsageError(f"stream.{side}.input=keyonlytext is not supported. Read the key and ignore the value.")
        is_key_only = self._wire_format(f"stream.{side}.output") == "keyonlytext"
        return Program(
            self._credentials.conceal_command(argv),
            input_separator=self._separator(f"stream.{side}.input.field.separator"),
            output_separator=self._separator(f"stream.{side}.output.field.separator"),
            key_fields=0 if is_key_only else self._properties.number(f"stream.num.{side}.output.key.fields", 1, 1),
            variables=stage_variables(self._properties, "reduce" if option == "reducer" else "map"),
        )

    def _wire_format(self, name: str) -> str:
        value = (self._options.one("io") or self._properties.get(name, "text")).lower()
        if value not in ("text", "keyonlytext"):
            raise UsageError(
                f"-io or {name} is {value}, which is not supported. Programs must read and print lines of text."
            )
        return value

    def _separator(self, name: str) -> bytes:
        return os.fsencode(self._properties.separator(name))

    def _own_options(self, prefix: str) -> dict[str, str]:
        return {name.removeprefix(prefix): value for name, value in self._properties.items() if name.startswith(prefix)}


def key_rules(partitioner: str | None, properties: Properties, keys_are_offsets: bool, warnings: list[str]) -> KeyRules:
    partitioner = partitioner or properties.get("mapred.partitioner.class", "HashPartitioner")
    kind = _meaning_of(partitioner, _PARTITIONERS, "-partitioner")
    comparator = properties.get(_COMPARATOR, "Text$Comparator")
    sorts_by_field = _meaning_of(comparator, _COMPARATORS, _COMPARATOR)

    partition_by: tuple[KeyField, ...] = ()
    if kind == "key-field":
        count = properties.number(_PARTITION_FIELDS, 0)
        specs = _parse_specs(_PARTITION_OPTIONS, properties, warnings)
        partition_by = (KeyField(last_field=count),) if _PARTITION_FIELDS in properties else specs
    elif unused := {_PARTITION_FIELDS, _PARTITION_OPTIONS} & properties.keys():
        warnings.append(f"{min(unused)} has no effect without `-partitioner KeyFieldBasedPartitioner`, as in Hadoop.")

    sort_by: tuple[KeyField, ...] = (KeyField(numeric=True),) if keys_are_offsets else ()
    if sorts_by_field:
        sort_by = _parse_specs(_SORT_OPTIONS, properties, warnings)
    elif _SORT_OPTIONS in properties:
        warnings.append(
            f"{_SORT_OPTIONS} has no effect without `-D {_COMPARATOR}=KeyFieldBasedComparator`, as in Hadoop."
        )

    group_separator = _SEPARATOR if _SEPARATOR in properties else "stream.map.output.field.separator"
    return KeyRules(
        partitioner="offset" if kind == "hash" and keys_are_offsets else kind,
        separator=os.fsencode(properties.separator(_SEPARATOR)),
        partition_by=partition_by,
        sort_by=sort_by,
        group_fields=properties.number("amr.reduce.group.fields", 0),
        group_separator=os.fsencode(properties.separator(group_separator)),
    )


def _looks_like_class(text: str) -> bool:
    """`com.example.Mapper` does. `mapper.py` and `count.R` do not."""
    return re.fullmatch(r"(?:[a-z_]\w*\.)+[A-Z][\w$]*[a-z][\w$]*", text) is not None


def _meaning_of(name: str, supported: Mapping[str, _Meaning], place: str) -> _Meaning:
    for full_name, meaning in supported.items():
        if name.strip() in (full_name, full_name.rpartition(".")[2]):
            return meaning
    raise UsageError(f"{refusal(place, name)} The supported classes are {', '.join(supported)}.")


def refusal(place: str, name: str) -> str:
    return f"{place} names the Java class {name}, which is not supported, because no Java runs in a task."


def _named_format(options: Options, option: str, supported: Mapping[str, str]) -> str:
    """A Java class, or the registered name of a format, such as `parquet`."""
    name = options.one(option) or "text"
    return name if name.islower() and "." not in name else _meaning_of(name, supported, f"-{option}")


def _parse_specs(name: str, properties: Properties, warnings: list[str]) -> tuple[KeyField, ...]:
    """Read options in the style of `sort`, such as `-k1,1 -k2,2nr`."""
    fields, flags = [], ""
    for word in re.sub(r"-k\s+", "-k", properties.get(name, "")).split():
        if word in ("-n", "-r", "-nr"):
            flags += word
        elif not word.startswith("-k"):
            warnings.append(f"{word} in {name} is ignored, as in Hadoop. Only -k, -n, -r and -nr count.")
        elif spec := _SPEC.fullmatch(word[2:]):
            first, first_byte, first_flags, last, last_byte, last_flags = spec.groups("")
            own = first_flags + last_flags
            bounds = int(first), int(first_byte or 1), int(last or 0), int(last_byte or 0)
            fields.append(KeyField(*bounds, numeric="n" in own, reverse="r" in own))
        else:
            raise UsageError(f"{word} in {name} is not a key field. Write -kF[.C][nr][,F[.C][nr]], counting from 1.")
    if flags and not fields:
        fields.append(KeyField())
    return tuple(
        field
        if field.numeric or field.reverse
        else msgspec.structs.replace(field, numeric="n" in flags, reverse="r" in flags)
        for field in fields
    )
