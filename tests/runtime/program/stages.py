"""Runs one stage's program through the runtime, with no job around it."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from airflow_amr.model.job import InputFile, Job, Order, Split
from airflow_amr.model.value import Blob
from airflow_amr.planning.dialect import parse
from airflow_amr.runtime.inputs import Feed
from airflow_amr.runtime.program.process import Reporter
from airflow_amr.runtime.program.run import ProgramRun
from airflow_amr.runtime.program.workspace import Workspace
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.support.byte_strings import bytes_of, split_at_lf

VARIABLES = {"PYTHONHASHSEED": "0", "LC_ALL": "C.UTF-8"}


class Ran(NamedTuple):
    output: bytes
    bounds: list[int] | None
    """The rows printed before each line of input, then in all. None for one span."""
    reporter: Reporter


def run_program(folder, command, data, *options, stage="map", files=None, seed=0, **workspace_options):
    """`files` maps the side files' names to their text."""
    own = Path(tempfile.mkdtemp(dir=folder))
    for name in ("files", "container"):
        (own / name).mkdir()
    for name, text in (files or {}).items():
        (own / "files" / name).write_text(text)
        (own / "files" / name).chmod(0o555)
    arguments = ["-input", "in", "-output", "out", "-mapper", command, "-reducer", command, *options]
    recipe = parse(LOCAL, arguments, files_base="/", data_base="/").recipe
    job = Job("20240101-00ff", recipe, Blob("0" * 64, 0), "/work", seed, True, VARIABLES)
    order = Order(job, f"{stage[0]}-00003", 1, Split(InputFile("/in", 9, ""), 4, 5) if stage == "map" else None)
    workspace = Workspace(order, "local-0", own / "files", own / "container", **workspace_options)
    reporter = Reporter(recipe.reporter_prefix)
    run, lines = ProgramRun(workspace, stage, own, reporter), split_at_lf(data)
    feeds = [Feed(lines, np.ones(len(lines), np.int64), np.arange(len(lines)))] if data else []
    output = b"".join(bytes(bytes_of(printed)) for printed in run.printed(feeds))
    spans = run.spans.finish()
    return Ran(output, spans["eager"].read().tolist() if spans else None, reporter)


def shell(folder, script, data=b"", *options, **more):
    return run_program(folder, "sh script.sh", data, *options, files={"script.sh": script}, **more)
