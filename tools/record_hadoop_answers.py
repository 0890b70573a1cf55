"""Runs the jobs of tests/parity on real Hadoop Streaming, and records its answers.

With no names, it runs the jobs whose recorded answer is missing or stale. Those that need YARN start the cluster.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tests.parity.answers import ANSWERS_FILE, answer_in, question_of, recorded_answers
from tests.parity.inputs import data_files, side_files, write_files
from tests.parity.jobs import JOBS, Job
from tools.cluster import network
from tools.cluster.install import install
from tools.cluster.layout import STORAGE, Layout

LOCAL_RUNNER = ["-fs", "file:///", "-jt", "local", "-D", "mapreduce.framework.name=local"]
QUICK_POLLING = ["-D", "mapreduce.client.completion.pollinterval=200"]


def ask_hadoop(job: Job, layout: Layout, folder: Path) -> dict[str, str] | None:
    """Run the job in the empty `folder`. A job for YARN must be run from inside the cluster's network."""
    write_files(folder / "programs", side_files())
    output = folder / "output"
    if job.on_yarn:
        remote = f"hdfs://{layout.master}:8020/tmp/parity-{os.getpid()}"
        try:
            for name, content in data_files().items():
                STORAGE.make_folder(f"{remote}/data/{name}".rpartition("/")[0])
                with STORAGE.open_write(f"{remote}/data/{name}") as stream:
                    stream.write(content)
            _run(job, layout, folder, job.arguments(f"{remote}/data", f"{remote}/output"))
            for name in STORAGE.list_names(f"{remote}/output"):
                with STORAGE.open_read(f"{remote}/output/{name}") as stream:
                    write_files(output, {name: stream.read()})
        finally:
            STORAGE.remove(remote)
    else:
        write_files(folder / "data", data_files())
        own_scratch = ["-D", f"hadoop.tmp.dir={folder}/scratch"]
        _run(job, layout, folder, [*LOCAL_RUNNER, *own_scratch, *job.arguments(folder / "data", str(output))])
    return answer_in(output, job)


def _run(job: Job, layout: Layout, folder: Path, arguments: list[str]) -> None:
    environment = os.environ | {"HADOOP_CLIENT_OPTS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC", "LC_ALL": "C.UTF-8"}
    command = [str(layout.hadoop), "streaming", *QUICK_POLLING, *arguments]
    done = subprocess.run(command, cwd=folder / "programs", env=environment, capture_output=True)
    if bool(done.returncode) != job.fails:
        raise RuntimeError(f"Hadoop exited with {done.returncode}:\n{done.stderr[-6000:].decode(errors='replace')}")


def main(names: Annotated[list[str] | None, typer.Argument(help="Jobs to run again, stale or not.")] = None) -> None:
    layout, answers = Layout(), recorded_answers()
    names = names or [name for name, job in JOBS.items() if answers.get(name, {}).get("question") != question_of(job)]
    if unknown := set(names) - set(JOBS):
        raise SystemExit(f"There is no job named {min(unknown)} in tests/parity/jobs.py.")
    if any(JOBS[name].on_yarn for name in names) and not network.is_inside(layout):
        cluster = [sys.executable, "-m", "tools.cluster"]
        subprocess.run([*cluster, "up"], check=True)
        os.execv(sys.executable, [*cluster, "exec", sys.executable, "-m", "tools.record_hadoop_answers", *names])
    if not layout.hadoop.exists():
        install(layout)
    for name in names:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            answers[name] = {"question": question_of(JOBS[name]), "parts": ask_hadoop(JOBS[name], layout, Path(folder))}
        rows = (f"{json.dumps(name)}: {json.dumps(answers[name])}" for name in JOBS if name in answers)
        ANSWERS_FILE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    print(f"Recorded {len(names)} answers. The other {len(JOBS) - len(names)} were left as they are.")


if __name__ == "__main__":
    typer.run(main)
