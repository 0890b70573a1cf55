"""Sorts lines as `LC_ALL=C sort` does, into parts that are in order with one another.

One job samples the lines. The other cuts their range at the sample's quantiles, so each reducer gets a similar share.
"""

import os
import zlib
from pathlib import Path

from airflow.sdk import DAG, Param

from airflow_amr.functions import batch
from airflow_amr.operators import audited_job


def sample_lines(_, line):
    # A checksum, unlike a random number, makes the same choice when the auditor runs this line alone.
    if zlib.crc32(line.encode(errors="surrogateescape")) % int(os.environ["SAMPLE_EVERY"]) == 0:
        yield line[:100], None


@batch
def line_as_key(rows):
    return rows.select(["line", "source_row"])


@batch
def key_as_line(rows):
    return rows.select(["key", "source_row"])


with DAG(
    "total_sort",
    schedule=None,
    doc_md=__doc__,
    tags=["amr"],
    params={
        "input": Param(str(Path(__file__).with_name("word_count") / "sample.txt"), type="string"),
        "output": Param(
            "total_sort", type="string", description="A relative path starts in AMR_ROOT, or else AMR_HOME."
        ),
        "parts": Param(4, type="integer", minimum=1),
        "sample_every": Param(10, type="integer", minimum=1, description="Aim at 1,000 sampled lines for each part."),
    },
):
    sample = audited_job(
        "sample",
        input_paths="{{ params.input }}",
        output_path="{{ params.output }}/sample",
        mapper=sample_lines,
        env={"SAMPLE_EVERY": "{{ params.sample_every }}"},
        overwrite=True,
    )
    sample >> audited_job(
        "sort",
        input_paths="{{ params.input }}",
        output_path="{{ params.output }}/sorted",
        mapper=line_as_key,
        reducer=key_as_line,
        num_reducers="{{ params.parts }}",
        partitioner="org.apache.hadoop.mapred.lib.TotalOrderPartitioner",
        properties={"mapreduce.totalorderpartitioner.path": "{{ params.output }}/sample/part-00000"},
        overwrite=True,
    )
