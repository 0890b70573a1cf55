"""Two DAGs. Each day `access_log` turns a web server's log into Parquet. Its audit then triggers `access_log_report`.

A day's log is `access_log/raw/DAY.log` in AMR_ROOT or, by default, in the folder `amr` in Airflow's home. Where there
is none, a synthetic one is written.
"""

import re
import sys
from datetime import UTC, datetime
from pathlib import Path

from airflow.sdk import DAG, Asset, task
from web_server.synthetic_log import synthetic_log

from airflow_amr.functions import batch
from airflow_amr.hooks import AmrHook
from airflow_amr.operators import audited_job

REQUESTS = Asset("web_requests")
LINE = re.compile(r'(\S+) \S+ \S+ \[([^]]+)\] "(\w+) ([^ ?"]+)[^"]*" (\d{3}) (\d+|-)')


def parse_request(_, line):
    if match := LINE.match(line):
        host, time, method, path, status, size = match.groups()
        time = datetime.strptime(time, "%d/%b/%Y:%H:%M:%S %z")
        yield None, (time, host, method, path, int(status), None if size == "-" else int(size))
    else:
        print("reporter:counter:access log,malformed lines,1", file=sys.stderr)


@batch
def measure(requests):
    import pyarrow as pa  # here, so that parsing the DAG stays quick
    import pyarrow.compute as pc

    return {
        "path": requests["path"],
        "requests": pa.repeat(1, len(requests)),
        "errors": pc.greater_equal(requests["status"], 500).cast("int64"),
        "bytes": requests["bytes"].fill_null(0),
        "source_row": requests["source_row"],
    }


def add_up(path, measures):
    totals = (0, 0, 0)
    for each in measures:
        totals = tuple(total + amount for total, amount in zip(totals, each, strict=True))
    yield path, totals


with DAG("access_log", schedule="@daily", start_date=datetime(2026, 1, 1, tzinfo=UTC), doc_md=__doc__, tags=["amr"]):

    @task(multiple_outputs=True)
    def find_log(dag_run) -> dict[str, str]:
        day = (dag_run.logical_date or dag_run.run_after).date().isoformat()
        with AmrHook().get_conn() as amr:
            log = Path(amr.locate(f"access_log/raw/{day}.log"))
        if not log.exists():
            log = log.with_name(f"{day}.synthetic.log")
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_text("".join(synthetic_log(day)))
        return {"log": str(log), "output": f"access_log/requests/{day}"}

    paths = find_log()
    audited_job(
        "parse",
        input_paths=paths["log"],
        output_path=paths["output"],
        mapper=parse_request,
        num_reducers=0,
        output_format="parquet",
        properties={
            "amr.output.schema": "time timestamp[us, UTC], host string, method string, path string, "
            "status int16, bytes int64"
        },
        overwrite=True,
        outlets=[REQUESTS],
    )

with DAG("access_log_report", schedule=REQUESTS, doc_md=__doc__, tags=["amr"]):

    @task(multiple_outputs=True)
    def find_days(triggering_asset_events) -> dict:
        """One run may be triggered for several days at once, as after a backfill. The report then covers them all."""
        days = sorted({event.extra["output"] for event in triggering_asset_events[REQUESTS]})
        if not days:
            raise ValueError("This DAG reports on what access_log publishes. Trigger that DAG instead.")
        names = dict.fromkeys((Path(days[0]).name, Path(days[-1]).name))
        return {"days": days, "output": f"access_log/report/{'_to_'.join(names)}"}

    paths = find_days()
    audited_job(
        "by_path",
        input_paths=paths["days"],
        output_path=paths["output"],
        input_format="parquet",
        properties={"amr.input.columns": "path,status,bytes"},
        mapper=measure,
        combiner=add_up,
        reducer=add_up,
        overwrite=True,
    )
