"""Word count on a Hadoop cluster, once its input is complete.

It needs the extra `hdfs`, the connection `webhdfs_default`, and an `amr` connection `amr_hadoop` whose engine is
`hadoop`. Whoever fills the input folder writes `_SUCCESS` last.
"""

from airflow.providers.apache.hdfs.sensors.web_hdfs import WebHdfsSensor
from airflow.sdk import DAG, Asset, Param

from airflow_amr.operators import AuditOperator, StreamingMapReduceOperator

with DAG(
    "hdfs_word_count",
    schedule=None,
    doc_md=__doc__,
    tags=["amr"],
    params={
        "input": Param("/tmp/books", type="string", description="A folder on HDFS."),
        "output": Param("/tmp/word-counts", type="string"),
    },
):
    wait = WebHdfsSensor(task_id="wait", filepath="{{ params.input }}/_SUCCESS", poke_interval=10)
    count = StreamingMapReduceOperator(
        task_id="count",
        amr_conn_id="amr_hadoop",
        input_paths="{{ params.input }}",
        output_path="{{ params.output }}",
        mapper="python3 mapper.py",
        reducer="python3 reducer.py",
        files=["word_count/mapper.py", "word_count/reducer.py"],
        num_reducers=2,
        overwrite=True,
        deferrable=True,
        poll_interval=2,
    )
    audit = AuditOperator(task_id="audit", job=count, outlets=[Asset("hdfs_word_counts")])

    wait >> count
