"""Jobs in the styles that real ones have. Each must give the part files that Hadoop Streaming gives."""

import shlex
from typing import NamedTuple

LIB = "org.apache.hadoop.mapred.lib."
CODECS = "org.apache.hadoop.io.compress."
BY_FIELD = f"-partitioner {LIB}KeyFieldBasedPartitioner"
SORT_BY = (
    f"-D mapreduce.job.output.key.comparator.class={LIB}KeyFieldBasedComparator "
    "-D mapreduce.partition.keycomparator.options"
)
COMPRESS = "-D mapreduce.output.fileoutputformat.compress=true"
COUNT = "-mapper 'python3 words.py' -reducer 'python3 sum_late.py'"
COUNT_FILES = "-files words.py,sum_late.py"
SHOW = "-mapper 'python3 show.py' -numReduceTasks 0"


class Job(NamedTuple):
    command: str
    """Without -output. Each -input is taken from the data folder, and side files from the current one."""
    spans: str = ""
    """For each stage in turn, `exact` if every unit keeps a span of its own, or `wide`."""
    any_order: bool = False
    """Hadoop's order of lines is arbitrary, so they are compared sorted."""
    on_yarn: bool = False
    """The answer depends on splits or containers, which the local runner makes in its own way."""
    fails: bool = False

    def arguments(self, data, output):
        words = shlex.split(self.command)
        for index in (index + 1 for index, word in enumerate(words) if word == "-input"):
            words[index] = ",".join(f"{data}/{path}" for path in words[index].split(";"))
        return [*([] if self.on_yarn else ["-D", "mapreduce.job.maps=1"]), *words, "-output", output]


def python_job(source, mapper, reducer=None, *, generic="", more="", **expected):
    """A job of Python scripts, shipped with -files. With no reducer it is map-only."""
    scripts = ",".join(command.split()[0] for command in (mapper, reducer) if command)
    reduce = f"-reducer 'python3 {reducer}'" if reducer else "-reducer NONE"
    return Job(f"{generic} -files {scripts} -input {source} -mapper 'python3 {mapper}' {reduce} {more}", **expected)


STYLES = {
    "late-reducer": python_job("book.txt", "words.py", "sum_late.py", more="-numReduceTasks 3", spans="exact exact"),
    "groupby-reducer": python_job("book.txt", "words.py", "sum_groupby.py", spans="exact exact"),
    "eager-reducer": python_job("book.txt", "words.py", "first_of_key.py", spans="exact exact"),
    "end-of-input-reducer": python_job("book.txt", "words.py", "sum_at_end.py", spans="exact wide"),
    "top-n": python_job("book.txt", "words.py", "top_ten.py", spans="exact wide"),
    "running-number": python_job("book.txt", "words.py", "ranked.py", spans="exact wide"),
    "combiner": python_job(
        "book.txt",
        "words.py",
        "sum_late.py",
        more="-combiner 'python3 sum_late.py' -numReduceTasks 2",
        spans="exact exact exact",
    ),
    "in-mapper-combining": python_job("book.txt", "words_combined.py", "sum_late.py", spans="wide exact"),
    "header-as-names": python_job("sales.csv", "sales_by_header.py", "sum_late.py", spans="exact exact"),
    "header-skipped": python_job("sales.csv", "sales_skip_first.py", "sum_late.py", spans="exact exact"),
    "csv-writer": python_job("sales.csv", "sales_to_csv.py", spans="exact"),
    "multi-line-records": python_job("cards.txt", "cards.py", "sum_late.py", spans="wide exact"),
    "state-after-a-bad-line": python_job("visits.log", "leaky.py", "sum_late.py"),
    "hash-ordered": python_job("book.txt", "words_as_set.py", any_order=True, spans="exact"),
    "seeded-random": python_job("book.txt", "sample.py", spans="wide"),
    "child-process": python_job("poem.txt", "through_child.py", spans="wide"),
    "counters-and-a-flood": python_job("book.txt", "reporting.py", "sum_late.py", spans="exact exact"),
    "join": python_job(
        "'sales.csv;customers.tsv'",
        "join_tag.py",
        "join.py",
        generic="-D stream.num.map.output.key.fields=2 -D num.key.fields.for.partition=1 -D amr.reduce.group.fields=1",
        more=f"{BY_FIELD} -numReduceTasks 2",
        any_order=True,
        spans="exact exact",
    ),
    "secondary-sort": python_job(
        "visits.log",
        "visits.py",
        "sessions.py",
        generic=f"-D stream.num.map.output.key.fields=2 {SORT_BY}='-k1,1 -k2,2n' -D amr.reduce.group.fields=1 "
        "-D mapreduce.partition.keypartitioner.options=-k1,1",
        more=f"{BY_FIELD} -numReduceTasks 2",
        spans="exact exact",
    ),
    "secondary-sort-with-unnamed-groups": python_job(
        "visits.log",
        "visits.py",
        "sessions.py",
        generic=f"-D stream.num.map.output.key.fields=2 {SORT_BY}='-k1,1 -k2,2n'",
        spans="exact wide",
    ),
    "awk": Job(
        """-files sum.awk -input visits.log -mapper "awk -v OFS=\\\\t 'NF == 4 {print $1, $4}'" """
        "-reducer 'awk -f sum.awk' -numReduceTasks 2",
        spans="wide wide",
    ),
    "perl": Job("-files words.pl,sum.awk -input book.txt -mapper words.pl -reducer 'awk -f sum.awk'"),
    "grep": Job("-input book.txt -mapper 'grep -F tratra' -reducer NONE", spans="wide"),
    "cat-and-wc": Job("-input book.txt -mapper /bin/cat -reducer 'wc -l'"),
    "shell-pipeline": Job("""-input book.txt -mapper 'sh -c "cut -d a -f 1 | sort -u"' -reducer uniq"""),
}

OPTIONS = {
    "old-dialect": Job(
        "-input book.txt -file words.py -file ./sum_late.py -mapper words.py -reducer ./sum_late.py "
        "-jobconf mapred.reduce.tasks=2 -jobconf mapred.job.name=count"
    ),
    "configuration-file": Job(f"-conf job.xml {COUNT_FILES} -input poem.txt {COUNT}"),
    "links-and-a-package": Job(
        "-files stems.py,common.txt#stop,textlib,sum_late.py -input book.txt -mapper 'python3 stems.py stop' "
        "-reducer sum_late.py",
        spans="exact exact",
    ),
    "archive": Job(
        "-archives lists.zip#pack -files stems.py,textlib -input poem.txt "
        "-mapper 'python3 stems.py pack/lists/common.txt'"
    ),
    "globs-and-hidden-files": Job(f"-files show.py -input 'days/{{01,1?}};days/0[2-9]/*.txt' -input poem.txt {SHOW}"),
    "recursive": Job(f"-D mapred.input.dir.recursive=true {COUNT_FILES} -input days {COUNT}"),
    "lazy-output": Job("-input pairs.txt -mapper cat -reducer cat -numReduceTasks 9 -lazyOutput"),
    "key-fields-and-separators": Job(
        "-D stream.map.output.field.separator=: -D stream.num.map.output.key.fields=2 "
        "-D stream.reduce.input.field.separator=+ -D stream.reduce.output.field.separator=/ "
        "-D mapreduce.output.textoutputformat.separator=, -files visits.py -input visits.log "
        "-mapper 'python3 visits.py :' -reducer cat -numReduceTasks 2"
    ),
    "long-separators": Job(
        "-D stream.map.output.field.separator=aa -D stream.num.map.output.key.fields=2 -input poem.txt "
        "-mapper 'sed s/[aeiou]/aaa/' -reducer NONE"
    ),
    "partition-by-bytes": Job(
        "-D mapreduce.map.output.key.field.separator=' ' -D mapred.text.key.partitioner.options='-k2.1,2.3 -k1,1.1' "
        f"-input book.txt -mapper cat {BY_FIELD} -numReduceTasks 3"
    ),
    "partition-by-string": Job(f"-input 'poem.txt;messy.txt' -mapper cat {BY_FIELD} -numReduceTasks 3", any_order=True),
    "numbers-descending": Job(f"{SORT_BY}=-nr -input numbers.tsv -mapper cat -reducer cat"),
    "key-only-output": Job("-D stream.reduce.output=keyonlytext -input poem.txt -mapper cat -reducer 'cut -f 1'"),
    "identity-on-offsets": Job("-input book.txt -numReduceTasks 2", spans="exact exact"),
    "identity-classes": Job(
        "-D mapreduce.input.keyvaluelinerecordreader.key.value.separator== -D mapreduce.job.output.key.class="
        "org.apache.hadoop.io.Text -input pairs.txt -inputformat org.apache.hadoop.mapred.KeyValueTextInputFormat "
        f"-mapper {LIB}IdentityMapper -reducer {LIB}IdentityReducer -partitioner {LIB}HashPartitioner -numReduceTasks 2"
    ),
    "aggregate": Job(
        "-files aggregates.py -input visits.log -mapper 'python3 aggregates.py' -reducer aggregate -numReduceTasks 2",
        spans="exact exact",
    ),
    "key-value-input": Job(
        "-D key.value.separator.in.input.line== -D stream.map.input.field.separator=: -files show.py "
        f"-input pairs.txt -inputformat KeyValueTextInputFormat {SHOW}"
    ),
    "n-line-input": Job(
        f"-D mapred.line.input.format.linespermap=15 -files show.py -input poem.txt -inputformat {LIB}NLineInputFormat "
        + SHOW
    ),
    "record-delimiter": Job(
        "-D textinputformat.record.delimiter='name: ' -D stream.map.input.ignoreKey=false -files show.py "
        f"-input cards.txt {SHOW}",
        spans="exact",
    ),
    "long-lines-dropped": Job(
        f"-D mapreduce.input.linerecordreader.line.maxlength=12 -files show.py -input poem.txt {SHOW}"
    ),
    "compressed-input": Job(f"{COUNT_FILES} -input 'members.gz;book.bz2;book.deflate' {COUNT}", spans="exact exact"),
    "deflate-output": Job(f"{COMPRESS} -input poem.txt -mapper cat -reducer NONE"),
    "gzip-output": Job(
        f"-D mapred.output.compress=true -D mapred.output.compression.codec={CODECS}GzipCodec -input pairs.txt "
        "-mapper cat -numReduceTasks 7"
    ),
    "bzip2-output": Job(
        f"{COMPRESS} -D mapreduce.output.fileoutputformat.compress.codec={CODECS}BZip2Codec -input poem.txt -mapper cat"
    ),
}

PROCESS_RULES = {
    "argument-splitting": Job(
        r"""-files arguments.py -input poem.txt -reducer NONE """
        r"""-mapper "python3 arguments.py a\"b c\"d '' 'e \"f' g\\ h $HOME | > *" """
    ),
    "no-shebang": Job("-files no_shebang.sh,sum_late.py -input poem.txt -mapper no_shebang.sh -reducer sum_late.py"),
    "reducer-variables": python_job(
        "poem.txt",
        "words.py",
        "variables.py mapreduce_task_partition mapred_task_is_map map_input_file mapreduce_job_reduces",
        more="-numReduceTasks 2",
    ),
    "mapper-variables": python_job(
        "poem.txt",
        "variables.py my_day OWN mapreduce_job_name mapreduce_job_reduces mapreduce_task_ismap "
        "mapred_task_is_map mapred_task_partition mapreduce_map_input_file map_input_start map_input_length",
        generic="-D my.day=monday -D mapred.job.name=nightly",
        more="-cmdenv OWN=a=b",
    ),
    "messy-input": python_job("messy.txt", "show.py", spans="exact"),
    "messy-input-shuffled": Job(
        "-files show.py -input messy.txt -mapper cat -reducer 'python3 show.py'", any_order=True
    ),
    "odd-output": python_job("pairs.txt", "odd_output.py"),
    "empty-input-mapper": python_job("empty.txt", "ranked.py"),
    "empty-input-reducer": python_job("empty.txt", "words.py", "sum_late.py", more="-numReduceTasks 2"),
    "early-exit": Job("-input poem.txt -mapper 'head -n 3' -reducer NONE"),
    "early-exit-of-much-input": Job("-input book.txt -mapper 'sed p;p;p;p;p;p;p;p;p' -reducer 'head -n 3'", fails=True),
    "exit-code": Job("-input poem.txt -mapper 'grep nowhere'", fails=True),
    "exit-code-tolerated": Job(
        """-D stream.non.zero.exit.is.failure=false -input poem.txt -mapper 'sh -c "cat; exit 3"'"""
    ),
}

SPLITS = {
    "two-maps-by-default": python_job("book.txt", "show.py", on_yarn=True),
    "split-boundaries": python_job("boundaries.txt", "show.py", generic="-D mapred.map.tasks=5", on_yarn=True),
    "splits-of-several-files": python_job(
        "'days/*;empty.txt;members.gz'",
        "variables.py mapreduce_map_input_start mapreduce_map_input_length mapreduce_task_partition",
        generic="-D mapreduce.job.maps=9 -D mapreduce.input.fileinputformat.split.minsize=20000",
        on_yarn=True,
    ),
    "container-variables": python_job(
        "poem.txt",
        "variables.py A B C D",
        generic="-D mapred.map.tasks=1 -D mapreduce.map.env=A=1,B=$NOT_SET:2,C=3 -D mapreduce.map.env.D=4,5",
        more="-cmdenv C=6",
        on_yarn=True,
    ),
    "header-skipped-in-each-split": python_job("sales.csv", "sales_skip_first.py", "sum_late.py", on_yarn=True),
}

JOBS = STYLES | OPTIONS | PROCESS_RULES | SPLITS
