"""Whatever is typed, it is refused as a mistake or becomes a request that can be stored."""

from collections import Counter

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_amr.model.errors import UsageError
from airflow_amr.planning.dialect import parse
from airflow_amr.storage.filesystems import LOCAL

_WORDS = """
-input -output -mapper -reducer -combiner -numReduceTasks -D -jobconf -cmdenv -file -files -archives -partitioner
-inputformat -outputformat -io -lazyOutput -cacheFile NONE aggregate cat 2 -1 a=b a#b {a,b ' " \\ = , hadoop jar
org.apache.hadoop.mapred.lib.KeyFieldBasedPartitioner org.apache.hadoop.mapred.lib.IdentityMapper py:a:b
""".split()  # noqa: SIM905
_PROPERTIES = """
mapreduce.job.reduces stream.num.map.output.key.fields stream.map.output.field.separator mapreduce.task.timeout
mapreduce.partition.keypartitioner.options mapreduce.partition.keycomparator.options textinputformat.record.delimiter
mapreduce.output.fileoutputformat.compress amr.reduce.group.fields
""".split()  # noqa: SIM905
_values = st.text("-kn r,.019\t'é\udce9", max_size=8) | st.just("9" * 19)
_word = st.sampled_from(_WORDS) | _values | st.builds("-D{}={}".format, st.sampled_from(_PROPERTIES), _values)


def test_any_options_are_refused_or_survive_being_stored():
    endings = Counter()

    @settings(max_examples=1000)
    @given(st.lists(_word, max_size=5), st.booleans())
    def read(words, as_text):
        command = ["-input", "in", "-output", "out", "-mapper", "cat", *words]
        try:
            request = parse(LOCAL, " ".join(command) if as_text else command, files_base="/no", data_base="/no")
        except UsageError:
            endings["refused"] += 1
        else:
            assert msgspec.json.decode(msgspec.json.encode(request), type=type(request)) == request
            endings["accepted"] += any(word.startswith("-") for word in words)

    read()
    assert min(endings["refused"], endings["accepted"]) >= 10
