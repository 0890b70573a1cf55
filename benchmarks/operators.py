"""What the operators add in real Airflow, on a 100 KB job: `python -m benchmarks.operators`."""

import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from statistics import median

from tests.bench import REPOSITORY, prose
from tools.airflow_home import AirflowHome

REPEATS = 5
DAG = """
from airflow.sdk import DAG, task
from airflow_amr.operators import audited_job

with DAG("timed"):
    task(lambda: None, task_id="empty")() >> audited_job(
        "count", input_paths="in.txt", output_path="out", overwrite=True, num_reducers=2,
        mapper="/usr/bin/python3 mapper.py", reducer="/usr/bin/python3 reducer.py", files=["mapper.py", "reducer.py"],
    )
"""
IMPORT = """
import time
from airflow.sdk import DAG, BaseOperator, task
began = time.perf_counter()
from airflow_amr.operators import AuditOperator, StreamingMapReduceOperator, audited_job
print(time.perf_counter() - began)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, AirflowHome(folder) as home:
        imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT], env=home.env)) for _ in range(REPEATS)]
        shutil.copytree(REPOSITORY / "dags/word_count", home.dags, dirs_exist_ok=True)
        (home.dags / "timed.py").write_text(DAG)
        home.amr_home.mkdir()
        (home.amr_home / "in.txt").write_text(prose(6000))
        home.start("api-server", "dag-processor", "scheduler")
        for _ in range(REPEATS):
            if (run := home.wait("timed", home.trigger("timed"))).state != "success":
                raise SystemExit(run.log)
        durations = defaultdict(list)
        for task, seconds in home.sql("select task_id, duration from task_instance"):
            durations[task].append(seconds)
    print(f"importing the operators: {median(imports) * 1000:.0f} ms over airflow.sdk")
    for task, seconds in durations.items():
        print(f"{task}: {median(seconds):.2f} s")


if __name__ == "__main__":
    main()
