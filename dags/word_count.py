"""Word count with two unchanged Hadoop Streaming scripts.

To watch the audit catch a cheat, trigger it with the param `drill` set to a worker's name, such as `local-1`.
"""

from pathlib import Path

from airflow.sdk import DAG, Asset, Param, task

from airflow_amr.operators import AuditOperator, StreamingMapReduceOperator

with DAG(
    "word_count",
    schedule=None,
    doc_md=__doc__,
    tags=["amr"],
    params={
        "input": Param(str(Path(__file__).with_name("word_count") / "sample.txt"), type="string"),
        "output": Param(
            "word_count", type="string", description="A relative path starts in AMR_ROOT, or else AMR_HOME."
        ),
        "drill": Param(None, type=["null", "string"], description="A worker that will cheat, such as local-1."),
    },
):
    count = StreamingMapReduceOperator(
        task_id="count",
        input_paths="{{ params.input }}",
        output_path="{{ params.output }}",
        mapper="python3 mapper.py",
        reducer="python3 reducer.py",
        files=["word_count/mapper.py", "word_count/reducer.py"],
        num_maps=2,
        num_reducers=2,
        overwrite=True,
        drill="{{ params.drill }}",
    )
    audit = AuditOperator(task_id="audit", job=count, accountability=0.9999, outlets=[Asset("word_counts")])

    @task
    def report(published: str) -> int:
        """The number of distinct words."""
        return sum(part.read_bytes().count(b"\n") for part in Path(published).glob("part-*"))

    report(audit.output)
