import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_amr.model.errors import UsageError
from airflow_amr.model.recipe import Format, KeyField, Program, SideFile
from airflow_amr.planning.dialect import parse
from airflow_amr.planning.options import program_words, shell_words
from airflow_amr.storage.filesystems import LOCAL

PATHS = "-input in -output out "
SORTED_BY_FIELD = "-D mapred.output.key.comparator.class=org.apache.hadoop.mapred.lib.KeyFieldBasedComparator "


def parsed(command, files_base="/dags"):
    return parse(LOCAL, command, files_base=str(files_base), data_base="/data")


@pytest.mark.parametrize(
    "launcher",
    [
        "hadoop jar hadoop-streaming.jar",
        '"$HADOOP_HOME"/bin/hadoop jar ${HADOOP_HOME}/share/hadoop/tools/lib/hadoop-streaming-*.jar',
        "$HADOOP jar $STREAMING_JAR",
        "hadoop --config /etc/hadoop jar s.jar org.apache.hadoop.streaming.HadoopStreaming",
        "yarn jar s.jar \\\r\n",
        "# Every night\nmapred streaming \\\n",
        "hadoop-streaming",
    ],
)
def test_a_launcher_changes_nothing(launcher):
    assert parsed(f"{launcher} {PATHS} -mapper cat") == parsed(PATHS + "-mapper cat")


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(
            [
                "a",
                " ",
                "\\\n",
                "\\ x",
                "'b \"$x\\'",
                '"c \'\\" \\$ \\n"',
                "''",
                "$'\\t\\x41\\''",
                "x#",
                "\\|",
                "é",
                "=$ ",
            ]
        )
    )
)
def test_words_are_those_that_bash_makes(pieces):
    command = "-x " + "".join(pieces)
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True).stdout
    assert shell_words(command) == os.fsdecode(printed).split("\0")[:-1]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ('a"b c"d', ("a", "b c", "d")),
        ("grep '' x\\ y | wc\t-l", ("grep", "x\\", "y", "|", "wc\t-l")),
        ("""awk '{print "$1"}'  "open""", ("awk", '{print "$1"}', "open")),
    ],
)
def test_a_program_is_split_without_a_shell(command, words):
    assert program_words(command) == words


def test_a_whole_command_may_be_one_argument():
    assert parsed([f"mapred streaming {PATHS}"]) == parsed(PATHS.split())


def test_inputs_are_lists_of_globs():
    request = parsed("-input 'a,/b/{c,d}*,e\\,f' g -input hdfs://nn/h -output ../out")
    assert request.inputs == ("/data/a", "/b/{c,d}*", "/data/e,f", "/data/g", "hdfs://nn/h")
    assert request.output == "/out"


def test_the_default_file_system_applies_to_absolute_paths():
    assert parsed("-fs hdfs://nn:8020 -input /in -output file:///out").inputs == ("hdfs://nn:8020/in",)
    assert parsed("-fs file:/// -jt local -input /in -output out").inputs == ("/in",)


def test_a_clusters_file_system_holds_data_but_not_local_side_files():
    command = "-input /a,hdfs:///b,hdfs://other/c,file:/d -output hdfs:/out -files /e,hdfs:///f -cacheFile /g"
    request = parse(LOCAL, command, files_base="/dags", data_base="/data", default_system="hdfs://nn")
    assert (*request.inputs, request.output) == ("hdfs://nn/a", "hdfs://nn/b", "hdfs://other/c", "/d", "hdfs://nn/out")
    assert [file.url for file in request.side_files] == ["/e", "hdfs://nn/f", "hdfs://nn/g"]


@pytest.mark.parametrize(
    ("options", "reducers"),
    [
        ("", 1),
        ("-Dmapred.reduce.tasks=3", 3),
        ("-jobconf mapred.reduce.tasks=4 -D mapreduce.job.reduces=3", 4),
        ("-numReduceTasks 5 -D mapreduce.job.reduces=3", 5),
        ("-numReduceTasks 5 -reducer NONE", 0),
        ("-D n=6 -D 'mapreduce.job.reduces=${n}'", 6),
    ],
)
def test_the_count_of_reducers(options, reducers):
    assert parsed(PATHS + options).recipe.reducers == reducers


def test_a_configuration_file_yields_to_the_command(tmp_path):
    entries = {"mapred.reduce.tasks": 7, "mapred.job.name": "nightly"}
    body = "".join(f"<property><name>{name}</name><value>{value}</value></property>" for name, value in entries.items())
    (tmp_path / "job.xml").write_text(f"<configuration>{body}</configuration>")
    request = parsed(PATHS + "-D mapreduce.job.reduces=2 -conf job.xml", tmp_path)
    assert (request.name, request.recipe.reducers) == ("nightly", 2)


def test_side_files_and_their_links():
    request = parsed(
        PATHS + "-file bin/m.py -files r.py,/x/stop.txt#words -archives env.tgz#env -files r.py "
        "-cacheFile hdfs://nn/t#table -cacheArchive d.zip -mapper 'bin/m.py 1'"
    )
    assert request.side_files == (
        SideFile("/dags/bin/m.py", "m.py"),
        SideFile("/dags/r.py", "r.py"),
        SideFile("/x/stop.txt", "words"),
        SideFile("/dags/env.tgz", "env", unpack=True),
        SideFile("hdfs://nn/t", "table"),
        SideFile("/data/d.zip", "d.zip", unpack=True),
    )
    assert request.recipe.mapper == Program(("m.py", "1"))


def test_wildcards_and_escapes_in_side_files(tmp_path):
    for name in ("a.py", "b.py", "c d.txt"):
        (tmp_path / name).touch()
    request = parsed(PATHS + "-file *.py -files c%20d.txt", tmp_path)
    assert [file.link for file in request.side_files] == ["a.py", "b.py", "c d.txt"]


def test_properties_become_variables_under_both_names():
    variables = parsed(PATHS + "-D mapred.job.name=a=b -D my-own.day=1 -cmdenv my_own_day=2").recipe.variables
    assert (variables["mapred_job_name"], variables["mapreduce_job_name"], variables["my_own_day"]) == (
        "a=b",
        "a=b",
        "2",
    )


@pytest.mark.parametrize("name", ["fs.s3a.secret.key", "fs.s3a.access.key", "fs.azure.account.key.x"])
def test_hadoops_credentials_stay_out_of_the_recipe(name):
    request = parsed(PATHS + f"-D {name}=hunter2 -D 'url=${{{name}}}'")
    assert "hunter2" not in repr((request.recipe, request.properties))
    assert list(request.credentials.values()) == ["hunter2"] and name not in request.properties
    assert "programs get it, but it is not used to read the input" in request.warnings[0]


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ("-k2,2nr -k 1.2,3.4", (KeyField(2, 1, 2, 0, True, True), KeyField(1, 2, 3, 4))),
        ("-nr -k1,1r -k2", (KeyField(1, 1, 1, reverse=True), KeyField(2, numeric=True, reverse=True))),
        ("-n", (KeyField(numeric=True),)),
        ("-rn", ()),
    ],
)
def test_comparator_options(options, fields):
    assert (
        parsed(f"{PATHS}{SORTED_BY_FIELD}-D mapred.text.key.comparator.options='{options}'").recipe.keys.sort_by
        == fields
    )


def test_groups_are_cut_at_the_mappers_separator_unless_keys_have_their_own():
    options = PATHS + "-D amr.reduce.group.fields=2 -D stream.map.output.field.separator=. "
    assert (parsed(options).recipe.keys.group_fields, parsed(options).recipe.keys.group_separator) == (2, b".")
    assert parsed(options + "-D map.output.key.field.separator=-").recipe.keys.group_separator == b"-"


def test_a_registered_format_is_named_directly():
    assert parsed(PATHS + "-mapper cat -inputformat text").recipe.input_format == Format("text")


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ("-D mapred.reduce.task=2", "misspelling of mapred.reduce.tasks"),
        ("-D stream.num.reduce.output.fields=2", "misspelling of stream.num.reduce.output.key.fields"),
        ("-D 'stream.map.output.field.separator=\\t'", "is set to the literal characters \\t"),
        ("-D num.key.fields.for.partition=1", "no effect without `-partitioner"),
        ("-D mapred.text.key.comparator.options=-n", "no effect without `-D mapreduce.job.output.key.comparator.class"),
        (SORTED_BY_FIELD + "-D mapred.text.key.comparator.options=-rn", "-rn in"),
        ("-cmdenv 'TITLE=a b'", "TITLE holds a space"),
        ("-libjars x.jar", "-libjars has no effect"),
    ],
)
def test_warnings(options, warning):
    (only,) = parsed(PATHS + options).warnings
    assert warning in only


def test_a_map_only_job_may_print_keys_alone(bench):
    bench.write("in.txt", "a\tb\nc\n")
    bench.run("-D stream.map.output=keyonlytext -input in.txt -output out -mapper cat -numReduceTasks 0")
    assert bench.lines() == [b"a\tb", b"c"]


def test_a_malformed_umask_is_refused_before_anything_runs():
    with pytest.raises(UsageError, match="Write it as 027"):
        parsed(PATHS + "-D fs.permissions.umask-mode=77")


def test_sound_properties_get_no_warning():
    names = ("mapreduce.map.memory.mb", "mapreduce.reduce.memory.mb", "mapreduce.job.queuename", "my.report.day")
    assert parsed(PATHS + " ".join(f"-D {name}=1" for name in names)).warnings == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-mapper com.example.MyMapper", "Java class com.example.MyMapper"),
        ("-reducer org.apache.hadoop.mapred.lib.LongSumReducer", "LongSumReducer, which is not supported"),
        ("-partitioner com.example.ByDay", "com.example.ByDay"),
        ("-inputformat SequenceFileAsTextInputFormat", "SequenceFileAsTextInputFormat"),
        ("-outputformat org.apache.hadoop.mapred.SequenceFileOutputFormat", "SequenceFileOutputFormat"),
        ("-inputreader StreamXmlRecord,begin=a,end=b", "StreamXmlRecord"),
        ("-D mapred.output.compress=true -D mapred.output.compression.codec=a.SnappyCodec", "SnappyCodec"),
        ("-D mapred.output.key.comparator.class=a.Mine", "a.Mine"),
        ("-D mapred.output.value.groupfn.class=a.ByUser", "a.ByUser"),
        ("-inputformat a.In -mapper a.Map -partitioner a.Part -outputformat a.Out", "(?s)a.In.*a.Map.*a.Part.*a.Out"),
        ("-D textinputformat.record.delimiter=,", "Add `-mapper cat`"),
        ("-mapper cat -io typedbytes", "typedbytes"),
        ("-inputformat avro", "no format named 'avro'"),
        ("-maper cat", "Did you mean -mapper"),
        ("\N{EN DASH}mapper cat", "Did you mean -mapper"),
        ("-mapper python3 m.py", "stray argument follows the value of -mapper"),
        ("-mapper -reducer cat", "-mapper needs a value"),
        ("-mapper ''", "-mapper is empty"),
        ("-mapper a -mapper b", "both 'a' and 'b'"),
        ("-numReduceTasks many", "whole number"),
        ("-numReduceTasks 1000000", "at most 100,000"),
        ("-D name", "takes name=value"),
        ("-files a/x,b/x", "would both be named x"),
        ("-files a#../b", "cannot be named"),
        ("-conf missing.xml", "Cannot read -conf /dags/missing.xml"),
        ("-input /logs/$DAY", "needs a shell"),
        ('-cmdenv "DAY=`date`"', "needs a shell"),
        ("> log", "needs a shell"),
        ("-mapper 'cat", "never closed"),
        (SORTED_BY_FIELD + "-D mapred.text.key.comparator.options=-k0", "not a key field"),
    ],
)
def test_refusals_name_the_cause(options, message):
    with pytest.raises(UsageError, match=message):
        parsed(PATHS + options)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("-output o", "no -input"),
        ("-input i", "no -output"),
        ("hadoop jar examples.jar wordcount i o", "Only Hadoop Str"),
    ],
)
def test_an_incomplete_command_is_refused(command, message):
    with pytest.raises(UsageError, match=message):
        parsed(command)


@pytest.mark.parametrize(
    ("program", "warned"),
    [("cat | wc -l", True), ("bash -c 'cat | wc -l'", False), ("cut -d | -f 1", False), ("tr '|' x", False)],
)
def test_a_pipe_that_no_shell_will_run_gets_a_warning(program, warned):
    warnings = parsed([*PATHS.split(), "-mapper", program]).warnings
    assert any("holds a pipe" in warning for warning in warnings) == warned


def test_a_placeholder_cannot_be_written_by_hand():
    with pytest.raises(UsageError, match="stands for a credential"):
        parsed(PATHS + "-cmdenv API_TOKEN=hunter2 -mapper 'echo [credential:API_TOKEN]'")
