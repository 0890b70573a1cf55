"""How a job's keys are partitioned, ordered and grouped, from its options and properties."""

import os
import re

import msgspec

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import KeyField, KeyRules
from airflow_amr.planning import classes
from airflow_amr.planning.properties import Properties

_COMPARATOR = "mapreduce.job.output.key.comparator.class"
_SORT_OPTIONS = "mapreduce.partition.keycomparator.options"
_PARTITION_OPTIONS = "mapreduce.partition.keypartitioner.options"
_PARTITION_FIELDS = "num.key.fields.for.partition"
_SEPARATOR = "mapreduce.map.output.key.field.separator"
_SPEC = re.compile(r"([1-9]\d{0,8})(?:\.([1-9]\d{0,8}))?([nr]*)(?:,(\d{1,9})(?:\.(\d{1,9}))?([nr]*))?", re.ASCII)


def key_rules(partitioner: str | None, properties: Properties, keys_are_offsets: bool, warnings: list[str]) -> KeyRules:
    partitioner = partitioner or properties.get("mapred.partitioner.class", "HashPartitioner")
    kind = classes.meaning_of(partitioner, classes.PARTITIONERS, "-partitioner")
    comparator = properties.get(_COMPARATOR, "Text$Comparator")
    sorts_by_field = classes.meaning_of(comparator, classes.COMPARATORS, _COMPARATOR)

    partition_by: tuple[KeyField, ...] = ()
    if kind == "key-field":
        count = properties.number(_PARTITION_FIELDS, 0)
        specs = parse_specs(_PARTITION_OPTIONS, properties, warnings)
        partition_by = (KeyField(last_field=count),) if _PARTITION_FIELDS in properties else specs
    elif unused := {_PARTITION_FIELDS, _PARTITION_OPTIONS} & properties.keys():
        warnings.append(f"{min(unused)} has no effect without -partitioner KeyFieldBasedPartitioner, as in Hadoop.")

    sort_by: tuple[KeyField, ...] = (KeyField(numeric=True),) if keys_are_offsets else ()
    if sorts_by_field:
        sort_by = parse_specs(_SORT_OPTIONS, properties, warnings)
    elif _SORT_OPTIONS in properties:
        warnings.append(f"{_SORT_OPTIONS} has no effect without {_COMPARATOR}=KeyFieldBasedComparator, as in Hadoop.")

    group_separator = _SEPARATOR if _SEPARATOR in properties else "stream.map.output.field.separator"
    return KeyRules(
        partitioner="offset" if kind == "hash" and keys_are_offsets else kind,
        separator=os.fsencode(properties.separator(_SEPARATOR)),
        partition_by=partition_by,
        sort_by=sort_by,
        group_fields=properties.number("amr.reduce.group.fields", 0),
        group_separator=os.fsencode(properties.separator(group_separator)),
    )


def parse_specs(name: str, properties: Properties, warnings: list[str]) -> tuple[KeyField, ...]:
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
