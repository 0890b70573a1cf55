"""Interrupts a job while it replaces an output, and checks what a reader, the ledger and a retry then find.

`RandomKill` kills one part of the job at a random moment. `Publishing` injects a signal, a ledger error or a storage
error at one step of `amr run`'s publication. Every trial asserts that its fault landed.

`python -m tools.crashes 200` runs each fault at each step, then that many seeded kills. The tests run a few.
"""

import contextlib
import itertools
import json
import os
import random
import shlex
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from airflow_amr.cli import summary
from airflow_amr.cli.main import main
from airflow_amr.driver import recovery
from airflow_amr.driver.loop import finish
from airflow_amr.driver.recovery import catch_up, recover_all
from airflow_amr.history.retention import collect
from airflow_amr.ledger import datasets, jobs
from airflow_amr.ledger.database import Ledger
from airflow_amr.model.manifest import Owner
from airflow_amr.publish import committer
from airflow_amr.publish.committer import Swap
from airflow_amr.publish.staging import Staging
from airflow_amr.publish.verification import check_ledger
from airflow_amr.slice import Slice
from airflow_amr.storage.datasets import find_dataset, read_dataset
from airflow_amr.storage.filesystems import LOCAL, Storage
from tests.bench import MAPPER, REPOSITORY, WORD_COUNT, Bench, count_words, prose

VICTIMS = ("job", "worker", "auditor", "spawner", "everything")
SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")
FAULTS = ("SIGKILL", *SIGNALS, "ledger fails once", "ledger stays down", "storage fails once")
STEPS = {
    # The fault comes when the first call for which this holds has returned.
    "staged": (Staging, "fill", lambda *_: True),
    "journalling": (jobs, "update", lambda *_, **values: "dataset" in values),
    "old moved away": (Storage, "rename", lambda _, source, target: target.endswith("/old")),
    "swapped": (Swap, "commit", lambda *_: True),
    "recording": (datasets, "add", lambda *_: True),
    "recorded": (committer, "_end_sibling", lambda *_: True),
    "old provenance kept": (recovery, "_retire", lambda *_: True),
    "head signed": (Slice, "record_head", lambda amr: amr.committing.is_set()),
    "summary printed": (summary, "show", lambda *_: True),
}
OLD, NEW = prose(200, seed=1), prose(3000, seed=2)
NIGHTLY = Owner("nightly", "count", "scheduled__1", logical_date="2030-01-01")
COPY = "-input in.txt -output out -mapper cat -numReduceTasks 0 -D mapreduce.job.maps=1"
_MARK = "CRASH_TRIAL"


def drive(folder: str, in_airflow: bool, exchange: bool) -> None:
    """The process that runs a `RandomKill`'s job. It waits for its input to close, so no kill comes too late."""
    if not exchange:  # as on HDFS, where the swap is two renames
        committer._exchange = lambda *_: False
    with Bench(folder) as bench:
        finish(bench.amr, bench.submit(WORD_COUNT, owner=NIGHTLY if in_airflow else None, overwrite=True))
        sys.stdin.read()


def run_with_fault(fault: str, step: str, exchange: bool) -> None:
    """`amr run` in the current folder. It leaves the file `landed` once the fault has been felt."""
    owner, name, is_the_call = STEPS[step]
    function, execute, state = getattr(owner, name), Ledger._execute_on_sqlite, {"due": True, "down": False}

    def execute_unless_down(*arguments):
        if state["down"]:
            state["down"] = fault == "ledger stays down"
            Path("landed").touch()
            raise sqlite3.OperationalError("disk I/O error")
        return execute(*arguments)

    def call_then_fail(*arguments, **options):
        result = function(*arguments, **options)
        if state["due"] and is_the_call(*arguments, **options):
            state.update(due=False, down=fault.startswith("ledger"))
            if not state["down"]:
                Path("landed").touch()
                if fault.startswith("storage"):
                    raise ConnectionResetError("the answer was lost")
                signal.raise_signal(signal.Signals[fault])
        return result

    setattr(owner, name, call_then_fail)
    Ledger._execute_on_sqlite = execute_unless_down
    if not exchange:
        committer._exchange = lambda *_: False
    for each in SIGNALS:  # whatever the tests were started with
        signal.signal(signal.Signals[each], signal.SIG_DFL)
    sys.argv = ["amr", "run", *shlex.split(COPY), "--overwrite", "--json", "--workers", "1"]
    main()


def applies(fault: str, step: str) -> bool:
    """After the summary, neither the ledger nor storage is used."""
    return fault.startswith("SIG") or step != "summary printed"


def _python(call: str) -> list[str]:
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, {str(REPOSITORY)!r}); from tools import crashes; {call}",
    ]


def _check_settled(bench: Bench) -> None:
    output = str(bench.folder / "out")
    assert not list(bench.folder.glob(".amr-*")), "a sibling of the output was left"
    with bench.amr.ledger.reading() as db:
        assert datasets.current_at(db, output).digest == find_dataset(LOCAL, output).digest
        assert not jobs.leasing(db, output), "a job was left unfinished"


class Publishing:
    """Trials on one output. Each replaces a dataset that another job has read, whose provenance must outlive it."""

    def __init__(self, bench: Bench) -> None:
        self._bench, self._versions = bench, itertools.count()
        self._next_input()
        bench.run(COPY)

    def _next_input(self) -> list[bytes]:
        return self._bench.write("in.txt", f"version\t{next(self._versions)}\n").read_bytes().splitlines()

    def run(self, fault: str, step: str, exchange: bool = True) -> None:
        bench, output = self._bench, self._bench.folder / "out"
        bench.run("-input out -output reader -mapper cat -numReduceTasks 0 -D mapreduce.job.maps=1", overwrite=True)
        old, old_lines, new_lines = find_dataset(LOCAL, str(output)), read_output(output), self._next_input()
        done = subprocess.run(
            _python(f"crashes.run_with_fault({fault!r}, {step!r}, {exchange and step != 'old moved away'})"),
            cwd=bench.folder,
            env=os.environ | {"AMR_HOME": str(bench.home)},
            capture_output=True,
            text=True,
        )
        trial = f"{fault} at {step}: exit {done.returncode}\n{done.stderr}"
        assert (bench.folder / "landed").exists(), f"the fault did not land: {trial}"
        (bench.folder / "landed").unlink()
        published = self._publishes(fault, step)
        if fault == "SIGKILL":
            assert done.returncode == -signal.SIGKILL, trial
        else:
            failure = 128 + signal.Signals[fault] if fault in SIGNALS else 2
            assert done.returncode == (0 if published else failure), trial
            answer = json.loads(done.stdout)
            assert (answer["published"], answer["error"] is None) == (published, published), trial
            assert read_output(output) == (new_lines if published else old_lines), trial
            assert "Traceback" not in done.stderr, trial
        if fault == "ledger stays down" and published:
            assert "is published, but" in done.stderr, trial
        if fault in ("SIGKILL", "ledger stays down"):  # it could not settle, so a reader and then `amr gc` do
            catch_up(bench.amr)
            assert bench.last_report().published == published, trial
            collect_garbage(bench)
        assert read_output(output) == (new_lines if published else old_lines), trial
        assert bench.last_report().record.state == ("published" if published else "failed"), trial
        _check_settled(bench)
        with bench.amr.ledger.reading() as db:
            kept = datasets.get(db, old.digest).metadata_folder
        assert read_dataset(LOCAL, kept).digest == old.digest, f"the old output's provenance was lost: {trial}"
        check_ledger(bench.amr, [bench.amr.key.public])

    @staticmethod
    def _publishes(fault: str, step: str) -> bool:
        """Only a kill or a storage error can stop a swap that has begun."""
        first = "swapped" if fault in ("SIGKILL", "storage fails once") else "old moved away"
        return list(STEPS).index(step) >= list(STEPS).index(first)


def collect_garbage(bench: Bench) -> None:
    recover_all(bench.amr)
    list(collect(bench.amr, bench.amr.settings.retention_days, dry_run=False))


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


class RandomKill:
    def __init__(self, seed: int, folder: Path) -> None:
        self._draw, self._folder = random.Random(seed), folder
        self.victim = VICTIMS[seed % len(VICTIMS)]
        self._in_airflow, self._exchange = self._draw.random() < 0.5, self._draw.random() < 0.5
        self._gate = folder / "gate"

    def run(self) -> None:
        output, old, new = self._folder / "out", count_words(OLD), count_words(NEW)
        # Mappers wait while the gate is there, so that the one whose parent is to be killed cannot be missed.
        waits = f"(os.environ['AMR_WORKER'] == 'auditor') == {self.victim == 'auditor'}"
        wait = f"import os, time\nwhile {waits} and os.path.exists({str(self._gate)!r}):\n    time.sleep(0.01)\n"
        with Bench(self._folder) as bench:
            bench.word_count(OLD)
            bench.run(WORD_COUNT, owner=NIGHTLY)
            bench.word_count(NEW, wait + MAPPER)
        self._gate.touch()
        seen, done = [], threading.Event()

        def watch() -> None:
            while not done.wait(0.005):
                if (lines := read_output(output)) not in seen:
                    seen.append(lines)

        reader = threading.Thread(target=watch)
        reader.start()
        try:
            with self._start() as job:
                try:
                    self._kill(job)
                finally:
                    self._gate.unlink(missing_ok=True)
            if self.victim in ("job", "everything"):
                assert job.returncode == -signal.SIGKILL, "the kill did not land"
            elif self.victim != "spawner":
                assert job.returncode == 0, "the job did not ride out the loss"
            if job.returncode:
                with self._start() as retry:
                    pass
                assert retry.returncode == 0, "the retry failed"
        finally:
            done.set()
            reader.join()
        assert all(lines in (old, new, None) for lines in seen), "a reader saw a mix marked _SUCCESS"
        assert read_output(output) == new
        self._check_nothing_is_left()

    def _start(self) -> subprocess.Popen:
        command = _python(f"crashes.drive({str(self._folder)!r}, {self._in_airflow}, {self._exchange})")
        environment = os.environ | {_MARK: str(self._folder)}
        return subprocess.Popen(
            command, cwd=REPOSITORY, env=environment, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL
        )

    def _kill(self, job: subprocess.Popen) -> None:
        driver = psutil.Process(job.pid)
        runner = self._runner_at_gate(job)
        if self.victim not in ("worker", "auditor"):
            self._gate.unlink()
            time.sleep(self._draw.random() * 0.8)
        (spawner,) = driver.children()
        first = {"job": driver, "spawner": spawner, "everything": driver}.get(self.victim, runner)
        others = driver.children(recursive=True) if self.victim == "everything" else []
        assert first.status() != psutil.STATUS_ZOMBIE, "the kill came too late"
        first.kill()
        for process in others:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _runner_at_gate(self, job: subprocess.Popen) -> psutil.Process:
        """The worker or auditor, a child of the spawner, under which a mapper is waiting."""
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                for runner in (each for spawner in psutil.Process(job.pid).children() for each in spawner.children()):
                    for program in runner.children(recursive=True):
                        role = program.environ().get("AMR_WORKER")
                        is_mapper = "mapper.py" in program.cmdline()
                        if role and is_mapper and (role == "auditor") == (self.victim == "auditor"):
                            return runner
            time.sleep(0.02)
        raise AssertionError("the job ended before the kill")

    def _check_nothing_is_left(self) -> None:
        deadline = time.monotonic() + 30
        while left := [each for each in psutil.process_iter(["environ", "cwd"]) if self._is_ours(each.info)]:
            assert time.monotonic() < deadline, f"processes were left: {left}"
            time.sleep(0.05)
        home = self._folder / "home"
        with Bench(self._folder) as bench:
            _check_settled(bench)
            report = bench.last_report()
        files = {path for name in ("work", "audit", "scratch") for path in (home / name).iterdir()}
        files.discard(Path(report.record.plan.audit_folder))  # its programs are kept for traces
        assert not files, f"files were left: {files}"
        assert not report.convicted
        assert self.victim != "worker" or any(each.state == "lost" for each in report.attempts), "the kill did not land"

    def _is_ours(self, process: dict) -> bool:
        started_here = (process["environ"] or {}).get(_MARK) == str(self._folder)
        return started_here or (process["cwd"] or "").startswith(str(self._folder))


if __name__ == "__main__":
    trials = [each for each in itertools.product(FAULTS, STEPS, (True, False)) if applies(*each[:2])]
    with tempfile.TemporaryDirectory() as name, Bench(name) as bench:
        publishing = Publishing(bench)
        for each in trials:
            print(*each, sep=", ", file=sys.stderr)
            publishing.run(*each)
    for seed in range(int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as name:
            kill = RandomKill(seed, Path(name))
            print(f"seed {seed}: {kill.victim}", file=sys.stderr)
            kill.run()
    print(f"All {len(trials)} faults in publishing and {sys.argv[1]} random kills landed, and every trial passed.")
