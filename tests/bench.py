"""A folder with a slice of its own, in which tests write programs and run jobs."""

import os
import random
import secrets
import subprocess
import textwrap
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from airflow_amr.driver.loop import finish
from airflow_amr.driver.report import report
from airflow_amr.driver.submit import read_command, submit
from airflow_amr.ledger import tables
from airflow_amr.model.manifest import Owner
from airflow_amr.model.verdict import Policy
from airflow_amr.slice import Settings, Slice

REPOSITORY = Path(__file__).parents[1]
MAPPER = (REPOSITORY / "dags/word_count/mapper.py").read_text()
REDUCER = (REPOSITORY / "dags/word_count/reducer.py").read_text()
WORD_COUNT = (
    "-input in.txt -output out -mapper 'python3 mapper.py' -reducer 'python3 reducer.py' "
    "-files mapper.py,reducer.py -numReduceTasks 2"
)
DEFAULT_POLICY = Policy()


def prose(lines, vocabulary=20_000, seed=0):
    """At the default policy, a task needs about 6,000 units before it is sampled rather than replayed whole."""
    draw = random.Random(seed)
    return "".join(
        " ".join(f"w{draw.randrange(vocabulary)}" for _ in range(draw.randrange(6))) + "\n" for _ in range(lines)
    )


def count_words(text):
    return sorted(f"{word}\t{count}".encode(errors="surrogateescape") for word, count in Counter(text.split()).items())


def cheating(program, how, workers=("local-1",)):
    """The script, but on these workers (None: on all of them) it drops, alters or invents every 100th printed line."""
    chosen = "worker != 'auditor'" if workers is None else f"worker in {tuple(workers)!r}"
    tampered = {"drop": "[]", "alter": "[line + '0']", "invent": "[line, 'invented\\t1']"}[how]
    prelude = f"""
        import builtins, itertools, os
        worker, numbers = os.environ["AMR_WORKER"], itertools.count(1)
        def print(line):
            for each in {tampered} if {chosen} and next(numbers) % 100 == 0 else [line]:
                builtins.print(each)
    """
    return textwrap.dedent(prelude) + program


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


class Bench:
    def __init__(self, folder, **settings):
        self.folder = Path(folder)
        self.home = self.folder / "home"
        self.amr = Slice(Settings.build({"home": str(self.home), "workers": 2, "auditors": 2} | settings))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.amr.close()

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def word_count(self, text, mapper=MAPPER, reducer=REDUCER):
        """Write the files that WORD_COUNT names."""
        for name, content in (("in.txt", text), ("mapper.py", mapper), ("reducer.py", reducer)):
            self.write(name, content)

    def submit(self, command, policy=DEFAULT_POLICY, owner=None, **options):
        request = read_command(self.amr, command, str(self.folder), str(self.folder))
        return submit(self.amr, request, owner or Owner(run_id=secrets.token_hex(4)), policy, **options)

    def run(self, command, policy=DEFAULT_POLICY, **options):
        """As `amr run` does, in this process. Returns the job's report."""
        job_id = self.submit(command, policy, **options)
        finish(self.amr, job_id)
        return report(self.amr, job_id)

    def last_report(self):
        with self.amr.ledger.reading() as db:
            job_id = db.execute(tables.jobs.select().order_by(tables.jobs.c.submitted.desc())).first().id
        return report(self.amr, job_id)

    def cli(self, *args, **options):
        environment = os.environ | {"AMR_HOME": str(self.home)} | options.pop("env", {})
        command = ["amr", *map(str, args)]
        return subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=600, **options
        )

    def parts(self, output="out"):
        return {path.name: path.read_bytes() for path in sorted((self.folder / output).glob("part-*"))}

    def lines(self, output="out"):
        return sorted(line for part in self.parts(output).values() for line in part.split(b"\n")[:-1])
