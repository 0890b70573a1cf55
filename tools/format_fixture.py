"""Saves one small sample of every stored format, for later releases to open: `python -m tools.format_fixture VERSION`.

Run it once for each release that changes a format. A saved sample is never replaced.
"""

import shutil
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from tests.bench import MAPPER, REPOSITORY, WORD_COUNT, Bench

TEXT = "to be or\nnot to be\nthat is\nthe question\n"
CHEAT = "import os\nif os.environ['AMR_WORKER'] == 'local-1':\n    print('invented\\t1')\n"


def save(sample: Path) -> None:
    if sample.exists():
        sys.exit(f"{sample} exists. If that version was never released, remove it first.")
    socket.gethostname = lambda: "sample"
    folder = Path("/tmp/amr-sample")
    folder.mkdir()
    with Bench(folder) as bench:
        bench.word_count(TEXT, CHEAT + MAPPER)
        outcome = bench.run(f"{WORD_COUNT} -combiner 'python3 reducer.py'")
        shutil.copytree(folder / "out", sample / "out")
        shutil.copy(outcome.evidence[0], sample / "evidence")
        (sample / "auditor.pub").write_text(bench.amr.key.public.pem)
    with closing(sqlite3.connect(bench.home / "ledger.db")) as ledger:
        (sample / "ledger.sql").write_text("\n".join(ledger.iterdump()) + "\n")
    shutil.rmtree(folder)


if __name__ == "__main__":
    save(REPOSITORY / "tests/production/formats" / sys.argv[1])
