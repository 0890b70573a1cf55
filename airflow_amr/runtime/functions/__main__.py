"""`python -m airflow_amr.runtime.functions ROLE NAME`, in a folder that holds the files of wiring.py."""

import gc
import importlib
import os
import sys
import traceback
from pathlib import Path

import msgspec

from airflow_amr.model.errors import AmrError
from airflow_amr.runtime.functions.imports import Absent, prepare_arrow
from airflow_amr.runtime.functions.streams import Output, chunks
from airflow_amr.runtime.functions.wiring import VERSION, SnapshotReader, Wiring, file_names
from airflow_amr.runtime.marks import MarkWriter


def main(role: str, name: str) -> None:
    gc.disable()  # collecting among the imports' objects, now and at exit, would be a sixth of a short replay
    wiring_file, snapshot_file = map(Path, file_names(role))
    wiring = msgspec.json.decode(wiring_file.read_bytes(), type=Wiring)
    if wiring.version != VERSION:
        sys.exit(f"The job's functions are stored in format {wiring.version}, and this airflow-amr reads {VERSION}.")
    # What a function prints is for its author, and must not become records.
    output = Output(os.fdopen(os.dup(1), "wb"), MarkWriter(), is_late=role != "mapper")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    sys.meta_path.insert(0, Absent("airflow"))  # so that a job which runs here would run on a cluster too
    try:
        with snapshot_file.open("rb") as stream:
            function = SnapshotReader(stream).load()
        if wiring.batch or wiring.schemas:
            prepare_arrow()
        runner = importlib.import_module(".batches" if wiring.batch else ".records", "airflow_amr.runtime.functions")
        run = runner.run_mapper if role == "mapper" else runner.run_reducer
        gc.freeze()
        gc.enable()
        run(function, wiring, chunks(sys.stdin.buffer), output)
        output.end_input()
    except AmrError as error:
        sys.exit(f"The {role} {name} {error}.")
    except ModuleNotFoundError as error:
        traceback.print_exc()
        if (error.name or "").partition(".")[0] == "airflow":
            sys.exit(f"The {role} {name} uses a module that imports Airflow, which workers do not have.")
        sys.exit(f"Workers have no {error.name}. Ship it with -files, or install it (on Hadoop: amr pack --include).")
    finally:
        output.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
