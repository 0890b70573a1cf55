"""Runs a command with coverage.py in each of its Python processes: `python -m tools.measure COMMAND...`.

coverage.py follows child processes by itself, as pyproject.toml tells it to. Two kinds need more, which a .pth file
provides for as long as the command runs. `make coverage` reports what was measured.
"""

import os
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
VARIABLES = {
    "COVERAGE_PROCESS_START": str(REPOSITORY / "pyproject.toml"),
    "COVERAGE_FILE": str(REPOSITORY / ".coverage/data"),
}
_HOOK = (
    "import sys; any(word.startswith('airflow_amr.') for word in sys.orig_argv[:4]) "
    f"and __import__('runpy').run_path({__file__!r})['start_in_child']()\n"
)


def start_in_child() -> None:
    if "airflow_amr.engines.spawner" in sys.orig_argv:
        _save_before_killing()
    elif os.environ.get("AMR_WORKER", "auditor") != "auditor":  # a confined replay could not write its data
        _start_in_program()


def _save_before_killing() -> None:
    """The pool's children end by SIGKILL. Each kills its own process group after every call, so it saves then."""
    import coverage

    measuring, kill = coverage.Coverage.current(), os.killpg

    def save_and_kill(group: int, signal: int) -> None:
        if measuring and group == os.getpid() and threading.current_thread() is threading.main_thread():
            measuring.save()
        kill(group, signal)

    os.killpg = save_and_kill


def _start_in_program() -> None:
    """A job's program gets only the variables that Hadoop would give it, and must still see only those."""
    import coverage

    before = dict(os.environ)
    os.environ.update(VARIABLES)
    coverage.process_startup()
    os.environ.clear()
    os.environ.update(before)


def measure(command: list[str]) -> int:
    hook = Path(sysconfig.get_path("purelib"), "measure_amr.pth")
    hook.write_text(_HOOK)
    try:
        return subprocess.call(command, env=os.environ | VARIABLES)
    finally:
        hook.unlink()


if __name__ == "__main__":
    sys.exit(measure(sys.argv[1:]))
