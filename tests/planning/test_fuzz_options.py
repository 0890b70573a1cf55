"""Whatever is typed, it is refused as a mistake or becomes a request that can be stored."""

import contextlib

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


@settings(max_examples=1000)
@given(st.lists(_word, max_size=5), st.booleans())
def test_options(words, as_text):
    words = ["-input", "in", "-output", "out", "-mapper", "cat", *words]
    with contextlib.suppress(UsageError):
        request = parse(LOCAL, " ".join(words) if as_text else words, files_base="/nowhere", data_base="/nowhere")
        assert msgspec.json.decode(msgspec.json.encode(request), type=type(request)) == request
