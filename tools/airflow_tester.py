"""Runs DAGs by `dag.test()` for AirflowHome: a line of JSON in, the run's id out, and all that is logged to stderr."""

import json
import os
import sys
import traceback
from datetime import UTC, datetime
from unittest.mock import patch


def run(file, dag_id, conf, date, env):
    from airflow.dag_processing.dagbag import BundleDagBag

    with patch.dict(os.environ, env):
        folder = os.environ["AIRFLOW__CORE__DAGS_FOLDER"]
        bag = BundleDagBag(file, bundle_path=folder, bundle_name="dags-folder")
        if dag_id not in bag.dags:
            raise LookupError(f"{file} has no DAG {dag_id}. {bag.import_errors}")
        logical_date = datetime.now(UTC) if date == "now" else date and datetime.fromisoformat(date)
        return bag.dags[dag_id].test(run_conf=conf, logical_date=logical_date).run_id


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            run_id = run(**json.loads(line))
        except Exception:
            run_id = ""
            traceback.print_exc()
        sys.stdout.flush()
        print(run_id, file=answers, flush=True)


if __name__ == "__main__":
    main()
