"""An answer is a short digest of each part file, or None for a job that fails."""

import bz2
import gzip
import hashlib
import json
import zlib
from pathlib import Path

from tests.parity.inputs import data_files, side_files

ANSWERS_FILE = Path(__file__).with_name("answers.json")
DECOMPRESSORS = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".deflate": zlib.decompress, "": bytes}


def short_digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def answer_in(output, job):
    if not (output / "_SUCCESS").exists():
        return None
    answer = {}
    for part in sorted(output.glob("part-*")):
        lines = DECOMPRESSORS[part.suffix](part.read_bytes()).splitlines(keepends=True)
        answer[part.name] = f"{len(lines)} lines, {short_digest(b''.join(sorted(lines) if job.any_order else lines))}"
    return answer


def question_of(job):
    """Changes with all that Hadoop's answer depends on, so that a stale answer is noticed."""
    programs = [content for name, content in side_files().items() if Path(name).parts[0] in job.command]
    # The bytes of a compressed file depend on the library's version.
    data = [content for name, content in data_files().items() if Path(name).suffix not in DECOMPRESSORS]
    return short_digest(repr((job.command, job.any_order, job.on_yarn, programs, data)).encode())


def recorded_answers():
    return json.loads(ANSWERS_FILE.read_text())
