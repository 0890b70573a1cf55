"""Replays a mapper for each line of stdin, which names a folder and a command, and answers with a line of JSON."""

import json
import sys
from pathlib import Path

from airflow_amr.model.errors import AmrError
from airflow_amr.model.job import InputFile, Job, Order, Split
from airflow_amr.model.value import Blob
from airflow_amr.planning.dialect import parse
from airflow_amr.replay.replayer import Replayer
from airflow_amr.runtime.program.process import Limits
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.support.byte_strings import bytes_of

for line in sys.stdin:
    folder, command = json.loads(line)
    arguments = ["-input", "in", "-output", "out", "-mapper", command]
    recipe = parse(LOCAL, arguments, files_base="/", data_base="/").recipe
    job = Job("0-0", recipe, Blob("0" * 64, 0), "/work", 0, True, {})
    order = Order(job, "m-00000", 0, Split(InputFile("/in", 0, ""), 0, 0))
    replayer = Replayer(order, "map", Path(folder, "files"), Path(folder), Limits(seconds=120))
    try:
        answer = ["printed", b"".join(bytes(bytes_of(lines)) for lines in replayer.new_run().printed([])).decode()]
    except AmrError as error:
        answer = [type(error).__name__, str(error)]
    print(json.dumps(answer), flush=True)
