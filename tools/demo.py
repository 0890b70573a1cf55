"""`make demo`: word count in real Airflow, where one worker cheats, is caught and is replaced."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from airflow_amr.driver.report import report
from airflow_amr.slice import Settings, Slice
from tools.airflow_home import REPOSITORY, AirflowHome

CHEAT = "local-1"


def run_dag(folder):
    """Count the words of Python's own manual, which every machine has."""
    with AirflowHome(folder, env={"AMR_WORKERS": 2}) as home:
        shutil.copy(REPOSITORY / "dags/word_count.py", home.dags)
        shutil.copytree(REPOSITORY / "dags/word_count", home.dags / "word_count")
        manual = folder / "manual.txt"
        manual.write_text("".join(topics.values()), encoding="utf-8")
        print("Starting Airflow ...", flush=True)
        home.start("api-server", "dag-processor", "scheduler")
        run_id = home.trigger("word_count", {"input": str(manual), "drill": CHEAT})
        print(f"Running dags/word_count.py on Python's manual, with {CHEAT} told to cheat ...\n", flush=True)
        run = home.wait("word_count", run_id)
    if run.state != "success":
        sys.exit(f"The run failed: {run.states}. Its logs are in {folder / 'logs'}.")
    with Slice(Settings.build({"home": str(home.amr_home)})) as amr:
        return home.amr_home, report(amr, run.returned("count")["job"])


def show_verdicts(found):
    for attempt in found.attempts:
        if attempt.verdict:
            stage = attempt.verdict.stages[0]
            extent = f"the auditor ran {stage.replayed:,} of {stage.units:,} {stage.unit}s again"
            print(f"{attempt.name}  {attempt.worker}  {attempt.state:7} {extent}")
            if attempt.state == "wrong":
                print(f"           {attempt.reason}")
    print(f"\nConvicted: {', '.join(found.convicted)}.")
    print(f"Published {found.dataset.rows:,} lines to {os.path.relpath(found.dataset.output)}.")
    print(found.what_was_checked[0])


def show_trace(amr_home, found):
    part = Path(found.dataset.output, "part-00000")
    number, line = next(
        (number, line)
        for number, line in enumerate(part.read_text(encoding="utf-8").split("\n"), 1)
        if line.endswith("\t3") and line[:-2].isalpha() and line.islower()
    )
    place, home = f"{os.path.relpath(part)}:{number}", os.path.relpath(amr_home)
    amr = os.path.relpath(Path(sys.executable).with_name("amr"))
    print(f"\nWhere does the line {line!r} come from?\n$ AMR_HOME={home} {amr} trace {place}", flush=True)
    subprocess.run([amr, "trace", place], env=os.environ | {"AMR_HOME": home}, check=True)
    print(f"\nTo check the evidence:\n$ AMR_HOME={home} {amr} verify --replay {os.path.relpath(found.evidence[0])}")


def main():
    folder = Path(".demo/word_count").absolute()
    shutil.rmtree(folder, ignore_errors=True)
    amr_home, found = run_dag(folder)
    show_verdicts(found)
    show_trace(amr_home, found)


if __name__ == "__main__":
    main()
