"""Holds programs on their workers, so that a test can act while a wave is live."""

import textwrap
import time


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)
    return found


class Gate:
    """Holds a program on its worker, silent, until the test lets it go on."""

    def __init__(self, folder):
        self._folder = folder / "gate"
        self._folder.mkdir()

    def before(self, program):
        prelude = f"""
            import os, pathlib, time
            gate = pathlib.Path({str(self._folder)!r})
            if os.environ["AMR_WORKER"] != "auditor":
                (gate / os.environ["AMR_WORKER"]).write_text(str(os.getpid()))
                while not (gate / "open").exists():
                    time.sleep(0.1)
        """
        return textwrap.dedent(prelude) + program

    def waiting(self):
        """The process id of a program on each worker that has reached the gate."""
        return {path.name: int(pid) for path in self._folder.iterdir() if (pid := path.read_text())}

    def open(self):
        (self._folder / "open").touch()
