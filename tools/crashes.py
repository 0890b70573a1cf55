"""Kills parts of a job with SIGKILL while it replaces an output, and checks what a reader and a retry then find.

`python -m tools.crashes 200` runs that many seeded trials. The tests run a few.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

from airflow_amr.ledger import datasets, jobs
from airflow_amr.model.manifest import Owner
from airflow_amr.slice import swap
from airflow_amr.slice.loop import finish
from airflow_amr.storage.datasets import find_dataset
from airflow_amr.storage.filesystems import LOCAL, Storage
from tests.support import REPOSITORY, WORD_COUNT, Bench, count_words, prose

VICTIMS = ("job", "worker", "auditor", "spawner", "everything", "publisher")
PUBLISHER_STEPS = 12
"""The publisher can be killed before any of this many of its first changes to the output's folder and the ledger."""
OLD, NEW = prose(200, seed=1), prose(3000, seed=2)
NIGHTLY = Owner("nightly", "count", "scheduled__1", logical_date="2030-01-01")
_MARK = "CRASH_TRIAL"


def drive(folder: str, in_airflow: bool, exchange: bool, fatal_step: int) -> None:
    """The process that runs the job, as an Airflow task or `amr run` would."""
    steps = iter(range(sys.maxsize))

    def fatal(function):
        def call(*arguments, **options):
            if next(steps) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    def arm(*arguments, **options):
        """The journal is about to be written."""
        if "dataset" in options:
            for module, name in ((Storage, "rename"), (Storage, "remove"), (swap, "_exchange")):
                setattr(module, name, fatal(getattr(module, name)))
            datasets.record_published, jobs.update = fatal(datasets.record_published), update
        return (fatal(update) if "dataset" in options else update)(*arguments, **options)

    update, jobs.update = jobs.update, arm
    if not exchange:  # as on HDFS, where the swap is two renames
        swap._exchange = lambda *_: False
    with Bench(folder) as bench:
        job_id = bench.submit(WORD_COUNT, owner=NIGHTLY if in_airflow else None, overwrite=True)
        print(flush=True)
        finish(bench.amr, job_id)


def read_output(output: Path) -> list[bytes] | None:
    """What a careful reader gets: the lines of one folder that was marked complete before and after it read them."""
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as cleanup:
        folder = os.open(output, os.O_RDONLY)
        cleanup.callback(os.close, folder)
        os.stat("_SUCCESS", dir_fd=folder)
        lines = []
        for name in [name for name in os.listdir(folder) if name.startswith("part-")]:  # noqa: PTH208
            with os.fdopen(os.open(name, os.O_RDONLY, dir_fd=folder), "rb") as part:
                lines += part.read().splitlines()
        os.stat("_SUCCESS", dir_fd=folder)
        return sorted(lines)
    return None


class Trial:
    def __init__(self, seed: int, folder: Path, victim: str | None = None, step: int | None = None) -> None:
        self._draw, self._folder = random.Random(seed), folder
        self.victim = victim or VICTIMS[seed % len(VICTIMS)]
        self._in_airflow, self._exchange = self._draw.random() < 0.5, self._draw.random() < 0.5
        self._step = self._draw.randrange(PUBLISHER_STEPS) if step is None else step
        self.killed = False

    def run(self) -> None:
        output, old, new = self._folder / "out", count_words(OLD), count_words(NEW)
        with Bench(self._folder) as bench:
            bench.word_count(OLD)
            bench.run(WORD_COUNT, owner=NIGHTLY)
            bench.word_count(NEW)
        seen, done = [], threading.Event()

        def watch() -> None:
            while not done.wait(0.005):
                if (lines := read_output(output)) not in seen:
                    seen.append(lines)

        reader = threading.Thread(target=watch)
        reader.start()
        try:
            with self._start(self._step if self.victim == "publisher" else -1) as job:
                job.stdout.readline()
                if self.victim != "publisher":
                    self._kill_at_random(job)
            self.killed |= job.returncode == -signal.SIGKILL
            survived = job.returncode == 0
            assert survived or self.victim not in ("worker", "auditor"), "the job did not ride out the loss"
            if not survived:
                with self._start(-1) as retry:
                    retry.stdout.read()
                assert retry.returncode == 0, "the retry failed"
        finally:
            done.set()
            reader.join()
        assert all(lines in (old, new, None) for lines in seen), "a reader saw a mix marked _SUCCESS"
        assert read_output(output) == new
        self._check_nothing_is_left()

    def _start(self, fatal_step: int) -> subprocess.Popen:
        call = f"drive({str(self._folder)!r}, {self._in_airflow}, {self._exchange}, {fatal_step})"
        command = [sys.executable, "-c", f"from tools.crashes import drive; {call}"]
        environment = os.environ | {_MARK: str(self._folder)}
        return subprocess.Popen(
            command, cwd=REPOSITORY, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def _kill_at_random(self, job: subprocess.Popen) -> None:
        """At a random moment after a random one of the job's programs has started."""
        programs, wanted = set(), self._draw.randrange(1, 5)
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
                for process in family:
                    role = {None: None, "auditor": "auditor"}.get(process.environ().get("AMR_WORKER"), "worker")
                    if role and self.victim in (role, "job", "spawner", "everything"):
                        programs.add(process.pid)
                        if len(programs) >= wanted:
                            victims = {"job": family[:1], "spawner": family[1:2], "everything": family}
                            self._kill(victims.get(self.victim) or [process.parent()])
                            return
            time.sleep(0.001)

    def _kill(self, victims: list[psutil.Process]) -> None:
        time.sleep(self._draw.random() * (0.02 if self.victim in ("worker", "auditor") else 0.3))
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
                self.killed = True

    def _check_nothing_is_left(self) -> None:
        deadline = time.monotonic() + 30
        while left := [each for each in psutil.process_iter(["environ", "cwd"]) if self._is_ours(each.info)]:
            assert time.monotonic() < deadline, f"processes were left: {left}"
            time.sleep(0.05)
        home = self._folder / "home"
        files = [
            *self._folder.glob(".amr-*"),
            *(path for name in ("work", "audit", "scratch") for path in (home / name).iterdir()),
        ]
        assert not files, f"files were left: {files}"
        with Bench(self._folder) as bench, bench.amr.ledger.reading() as db:
            output = str(self._folder / "out")
            assert datasets.current_at(db, output).digest == find_dataset(LOCAL, output).digest
            assert not jobs.leasing(db, output)
            assert not bench.last_report().convicted

    def _is_ours(self, process: dict) -> bool:
        started_here = (process["environ"] or {}).get(_MARK) == str(self._folder)
        return started_here or (process["cwd"] or "").startswith(str(self._folder))


if __name__ == "__main__":
    kills: Counter[str] = Counter()
    for seed in range(int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as name:
            trial = Trial(seed, Path(name))
            print(f"seed {seed}: {trial.victim}", file=sys.stderr)
            trial.run()
            kills[trial.victim] += trial.killed
    print(f"Every trial passed. Kills that landed: {dict(kills)}")
