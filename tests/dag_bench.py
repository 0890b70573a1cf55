"""Writes DAGs for tests, and runs them."""

import json
import secrets
import textwrap

from tests.bench import Bench

PRELUDE = """
import os
from datetime import timedelta
from pathlib import Path
from airflow.sdk import DAG, Asset, AssetAlias, BaseNotifier, task, task_group
from airflow_amr.operators import AuditOperator, StreamingMapReduceOperator, audited_job
from airflow_amr.sensors import AuditedDatasetSensor

HERE = {folder!r}
COUNT = dict(
    input_paths=HERE + "/in.txt", output_path=HERE + "/out", mapper="python3 mapper.py", reducer="python3 reducer.py",
    files=[HERE + "/mapper.py", HERE + "/reducer.py"], num_maps=2, num_reducers=1,
)

@task
def downstream(path):
    return sorted(os.listdir(path))

with DAG({dag_id!r}, default_args={{"retry_delay": timedelta(0)}}) as dag:
"""


def write_dag(home, folder, body):
    """A DAG with these tasks, in which COUNT is the job over the files of `Bench.word_count`. Returns its id."""
    dag_id = f"dag_{secrets.token_hex(4)}"
    source = PRELUDE.format(folder=str(folder), dag_id=dag_id) + textwrap.indent(textwrap.dedent(body), "    ")
    (home.dags / f"{dag_id}.py").write_text(source)
    return dag_id


def connection(conn_id, conn_type="amr", **fields):
    return {f"AIRFLOW_CONN_{conn_id.upper()}": json.dumps({"conn_type": conn_type} | fields)}


class DagBench(Bench):
    """A bench whose slice is the embedded slice of the DAGs that it runs by `dag.test()`."""

    def __init__(self, folder, airflow):
        super().__init__(folder)
        self.airflow, self.dag_id = airflow, None

    def dag(self, body, **options):
        for path in self.airflow.dags.glob("*.py"):  # each run parses the whole folder
            path.unlink()
        self.dag_id = write_dag(self.airflow, self.folder, body)
        return self.again(**options)

    def again(self, env=None, **options):
        slice_ = {"AMR_HOME": str(self.home), "AMR_WORKERS": "2"}
        return self.airflow.test(self.dag_id, env=slice_ | (env or {}), **options)
