"""`python -m airflow_amr.runtime.functions ROLE NAME`, in a folder that holds the two files that protocol.py names.

It keeps Airflow out of a function's process, and pandas too until the function asks for it.
"""

import gc
import importlib
import os
import sys
import traceback
from pathlib import Path

import msgspec

from airflow_amr.model.errors import AmrError
from airflow_amr.runtime.functions.protocol import VERSION, FunctionConfig, Output, SnapshotReader, chunks, file_names
from airflow_amr.runtime.program.marks import MarkWriter


def main(role: str, name: str) -> None:
    gc.disable()  # collecting among the imports' objects, now and at exit, would be a sixth of a short replay
    config_file, snapshot_file = map(Path, file_names(role))
    config = msgspec.json.decode(config_file.read_bytes(), type=FunctionConfig)
    if config.version != VERSION:
        sys.exit(f"The job's functions are stored in format {config.version}, and this airflow-amr reads {VERSION}.")
    # What a function prints is for its author, and must not become records.
    output = Output(os.fdopen(os.dup(1), "wb"), MarkWriter(), is_late=role != "mapper")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    sys.meta_path.insert(0, _HiddenPackage("airflow"))  # so that a job which runs here would run on a cluster too
    try:
        with snapshot_file.open("rb") as stream:
            function = SnapshotReader(stream).load()
        if config.batch or config.schemas:
            _prepare_arrow()
        runner = importlib.import_module(".batches" if config.batch else ".records", "airflow_amr.runtime.functions")
        run = runner.run_mapper if role == "mapper" else runner.run_reducer
        gc.freeze()
        gc.enable()
        run(function, config, chunks(sys.stdin.buffer), output)
        output.end_input()
    except AmrError as error:
        sys.exit(f"The {role} {name} {error}.")
    except ModuleNotFoundError as error:
        traceback.print_exc()
        if (error.name or "").partition(".")[0] == "airflow":
            sys.exit(f"The {role} {name} uses a module that imports Airflow, which workers do not have.")
        sys.exit(
            f"The {role} {name} needs the module {error.name}, which workers do not have. Ship it with `-files`, or "
            "install it (on Hadoop, with `amr pack --include`)."
        )
    finally:
        output.close()


class _HiddenPackage:
    """On `sys.meta_path`, makes a package seem not to be installed."""

    def __init__(self, package: str) -> None:
        self._package = package

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == self._package:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def _prepare_arrow() -> None:
    """pyarrow imports pandas, for 0.3 s, just to ask whether an object is one of its. It tries once, so let that fail.

    A function can still import pandas, and `to_pandas` still works.
    """
    import pyarrow as pa

    from airflow_amr.support.memory import reuse_freed_memory

    reuse_freed_memory()
    sys.meta_path.insert(0, hidden := _HiddenPackage("pandas"))
    pa.array([0])
    sys.meta_path.remove(hidden)
    pa.set_cpu_count(1)  # a task has one core, and threads would add floats up in any order


if __name__ == "__main__":
    main(*sys.argv[1:])
