"""Input far past a limit is refused by name, by processes that the system holds to a little memory and CPU time."""

import bz2
import gzip
import resource
import subprocess
import sys
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_amr.evidence import INDEX_NAME

pytestmark = pytest.mark.slow

MEMORY_CAP, CPU_CAP_SECONDS = 1 << 30, 30
PIECE, PIECES = b"a" * (4 << 20), 16_384  # 64 GiB, which could not even be read within the caps
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_CAP_SECONDS, CPU_CAP_SECONDS))


def refusal(bench, source, *options, mapper="cat"):
    command = ["-input", source, "-output", "out", "-mapper", mapper, "-Dmapreduce.job.maps=1", *options]
    command += ["-Dmapreduce.map.maxattempts=1", "-Dmapreduce.reduce.maxattempts=1"]
    done = bench.cli("run", *command, preexec_fn=capped)
    assert (done.returncode, (bench.folder / "out").exists()) == (2, False), done.stderr
    return done.stderr


def sparse(path, start=b""):
    with path.open("wb") as stream:
        stream.write(start)
        stream.truncate(len(PIECE) * PIECES)
    return path


def test_the_cap_is_real():
    command = [sys.executable, "-c", f"bytearray({MEMORY_CAP})"]
    assert b"MemoryError" in subprocess.run(command, preexec_fn=capped, capture_output=True).stderr


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_line(bench, suffix):
    bench.write(f"in.{suffix}", COMPRESSORS[suffix](PIECE) * PIECES)
    assert "is longer than the limit of 256 MiB" in refusal(bench, f"in.{suffix}")
    assert len(bench.last_report().attempts) == 1


@pytest.mark.parametrize("options", [[], ["-Dtextinputformat.record.delimiter=END"]])
def test_a_plain_line_or_record(bench, options):
    sparse(bench.folder / "in.txt", b"text" * 10)
    one_split = "-Dmapreduce.input.fileinputformat.split.minsize=99999999999"
    assert "is longer than the limit of 256 MiB" in refusal(bench, "in.txt", one_split, *options)


def test_a_parquet_row(bench):
    pq.write_table(pa.table({"cell": [bytes(260 << 20)]}), bench.folder / "in.parquet", compression="zstd")
    assert "is longer than the limit of 256 MiB" in refusal(bench, "in.parquet", "-inputformat", "parquet")


def test_parquet_rows_that_a_dictionary_expands_past_the_memory(bench):
    cells = pa.DictionaryArray.from_arrays([0] * PIECES, [PIECE[:100_000]])
    pq.write_table(pa.table({"cell": cells}), bench.folder / "in.parquet", store_schema=False)
    assert "do not fit in memory" in refusal(bench, "in.parquet", "-inputformat", "parquet")


def test_a_program_that_floods_stdout(bench):
    bench.write("in.txt", "x\n")
    assert "is longer than the limit of 256 MiB" in refusal(bench, "in.txt", mapper="cat /dev/zero")


def test_a_receipt(bench):
    (bench.folder / "m-00000.0").mkdir()
    sparse(bench.folder / "m-00000.0" / ("0" * 64))
    program = """
import os
from airflow_amr.audit.judge import pin
from airflow_amr.model.job import Job, Order
from airflow_amr.storage.filesystems import LOCAL
pin(LOCAL, Order(Job("0-0", None, None, os.getcwd(), 0, True, {}), "m-00000", 0), "local-0", "0" * 64, [])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=bench.folder, preexec_fn=capped, capture_output=True)
    assert b"is larger than the limit of 16,777,216 bytes" in done.stderr


def test_an_evidence_files_index(bench):
    header = tarfile.TarInfo(INDEX_NAME)
    header.size, header.mode = len(PIECE) * PIECES // 2, 0o600
    sparse(bench.folder / "evidence.tar", header.tobuf(tarfile.GNU_FORMAT))
    bench.write("key.pem", bench.amr.key.public.pem)
    done = bench.cli("verify", "evidence.tar", "--key", "key.pem", preexec_fn=capped)
    assert (done.returncode, "does not begin as an evidence file" in done.stderr) == (1, True)


def test_an_archive_of_side_files(bench):
    header = tarfile.TarInfo("table")
    header.size = len(PIECE) * PIECES
    bench.write("in.txt", "x\n")
    bench.write("big.tgz", gzip.compress(header.tobuf()) + gzip.compress(PIECE) * PIECES)
    assert "more than the limit of 32 GiB" in refusal(bench, "in.txt", "-archives", "big.tgz")
