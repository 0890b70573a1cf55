"""How long each page takes on a real API server, with a full ledger and a large output. Prints JSON.

One real job sorts the output and catches a drill. The rest of the ledger is copies of its rows, without files.
"""

import argparse
import json
import platform
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import requests
import sqlalchemy as sa

from airflow_amr.ledger import tables, workers
from airflow_amr.model.job import Drill
from airflow_amr.model.manifest import Owner
from airflow_amr.slice import cores
from tests.bench import Bench
from tools.airflow_home import AirflowHome

LINE_BYTES, WORKERS, DAGS, DAYS = 100, 50, 40, 29
TARGET_MS = 300


def write_input(path, megabytes):
    """Lines of random letters, whose keys are their first ten."""
    draw = np.random.default_rng(0)
    with path.open("wb") as stream:
        for _ in range(megabytes):
            lines = draw.integers(ord("a"), ord("z") + 1, (10**6 // LINE_BYTES, LINE_BYTES), np.uint8)
            lines[:, 10], lines[:, -1] = ord("\t"), ord("\n")
            stream.write(lines.tobytes())


def run_real_job(bench, megabytes):
    write_input(bench.folder / "in.txt", megabytes)
    bench.write("copy.py", "import sys\nfor line in sys.stdin:\n    sys.stdout.write(line)\n")
    programs = "-files copy.py -mapper 'python3 copy.py' -reducer 'python3 copy.py'"
    return bench.run(
        f"-D mapreduce.job.maps=2 {programs} -input in.txt -output out -numReduceTasks 4",
        owner=Owner("real", "sort", "run"),
        drill=Drill(("local-1",)),
    )


def fill_ledger(bench, real_id, attempts, job_attempts):
    """Each job reads the one before it in its DAG. One attempt in 500 was wrong, and was run again."""
    draw, now, count = random.Random(0), time.time(), max(attempts // job_attempts, 1)
    with bench.amr.ledger.writing() as db:

        def real(table, *conditions):
            return dict(db.execute(sa.select(table).where(*conditions)).mappings().first())

        job = real(tables.jobs, tables.jobs.c.id == real_id)
        dataset, wave = real(tables.datasets), real(tables.waves)
        passed = real(tables.attempts, tables.attempts.c.state == "passed", tables.attempts.c.task < "r")
        wrong = real(tables.attempts, tables.attempts.c.state == "wrong")
        for index in range(count):
            name, start = f"copy-{index}", now - DAYS * 86_400 * (1 - (index + 1) / count)
            place = {"id": name, "dag_id": f"dag-{index % DAGS}", "run_id": name, "output": f"/out/{name}"}
            times = {"submitted": start, "finished": start + 60}
            db.execute(
                tables.jobs.insert(), job | place | times | {"drill": False, "dataset": name, "maps": job_attempts}
            )
            db.execute(tables.waves.insert(), wave | {"id": name, "job_id": name})
            db.execute(tables.datasets.insert(), dataset | {"digest": name, "job_id": name, "output": place["output"]})
            source = f"copy-{index - DAGS}" if index >= DAGS else ""
            db.execute(tables.job_inputs.insert(), {"job_id": name, "url": f"/out/{source}/part", "dataset": source})
            rows, task, number = [], 0, 0
            for at in range(job_attempts):
                cheats = not number and draw.random() < 0.002
                began = start + 50 * at / job_attempts
                own = {"job_id": name, "wave_id": name, "task": f"m-{task:05d}", "number": number}
                own |= {"worker": f"host-{draw.randrange(WORKERS)}", "started": began, "ended": began + 10}
                rows.append((wrong if cheats else passed) | own)
                task, number = (task, 1) if cheats else (task + 1, 0)
            db.execute(tables.attempts.insert(), rows)
        workers.set_standing(db, "host-0", "quarantined", "auditor", "It was wrong.", name)
    return place


def addresses(report, last, megabytes):
    real, lines = f"jobs/{report.record.plan.job.id}", megabytes * 10**6 // LINE_BYTES
    caught = next(each.name for each in report.attempts if each.state == "wrong")
    return {
        "audits": "",
        "audits with findings": "?kind=findings",
        "audits of a worker": "?worker=host-0",
        "run tab": f"run?dag_id={last['dag_id']}&run_id={last['run_id']}",
        "job": f"jobs/{last['id']}",
        "workers": "workers",
        "worker": "worker?name=host-0",
        "finding": f"{real}/attempts/{caught}",
        "output": f"{real}/records?file=3&line={lines // 5}",
        "input": f"{real}/records?side=input&line={lines - 200}",
        "search with matches": f"{real}/records?q=abc",
        "search with none, one step": f"{real}/records?q=no+such+text",
        "trace back": f"{real}/trace?file=3&line={lines // 5}",
        "trace forward": f"{real}/trace?side=input&line={lines // 2}&way=all",
    }


def server_cpu_seconds():
    return sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))


def measure(home, pages, repeats):
    session, found = requests.Session(), {}
    session.trust_env, session.headers["Authorization"] = False, f"Bearer {home.token()}"
    session.get(f"{home.url}/amr/workers").raise_for_status()  # the first request imports the pages
    for name, address in pages.items():
        times, cpu = [], server_cpu_seconds()
        for _ in range(repeats):
            start = time.perf_counter()
            answer = session.get(f"{home.url}/amr/{address}")
            times.append(1000 * (time.perf_counter() - start))
            if not answer.ok or "· MapReduce</title>" not in answer.text or "cannot be read" in answer.text:
                raise RuntimeError(f"{name} gave {answer.status_code}: {answer.text[-1000:]}")
        cpu_ms = 1000 * (server_cpu_seconds() - cpu) / repeats
        found[name] = {
            "median_ms": round(statistics.median(times)),
            "max_ms": round(max(times)),
            "cpu_ms": round(cpu_ms),
        }
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attempts", type=int, default=100_000, help="in the ledger")
    parser.add_argument("--job-attempts", type=int, default=20, help="in each job; --attempts makes it one huge job")
    parser.add_argument("--output-mb", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--scratch", type=Path, help="a folder with room for four times the output")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder, AirflowHome(Path(folder, "airflow")) as home:
        with Bench(folder, home=str(home.amr_home)) as bench:
            report = run_real_job(bench, options.output_mb)
            last = fill_ledger(bench, report.record.plan.job.id, options.attempts, options.job_attempts)
        pages = measure(home.start("api-server"), addresses(report, last, options.output_mb), options.repeats)
    slowest = max(each["median_ms"] for each in pages.values())
    sizes = {"attempts": options.attempts, "job_attempts": options.job_attempts, "output_bytes": report.dataset.bytes}
    summary = {"slowest_median_ms": slowest, "target_ms": TARGET_MS, "met": slowest < TARGET_MS}
    print(json.dumps(sizes | {"machine": platform.machine(), "cores": cores(), "pages": pages} | summary, indent=1))


if __name__ == "__main__":
    main()
