"""Whatever a worker writes, the auditor's parsers either accept it or say that it is malformed or damaged."""

import contextlib
import json
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from airflow_amr.audit.comparison import same_rows
from airflow_amr.audit.judge import pin
from airflow_amr.audit.scan import Scan
from airflow_amr.driver.loop import run_tasks
from airflow_amr.driver.tracking import TrackedJob
from airflow_amr.model.errors import DamagedError, MalformedError
from airflow_amr.model.receipt import MAX_RECEIPT_BYTES, Result
from airflow_amr.runtime.inputs import stage_input
from airflow_amr.runtime.stage import open_result
from airflow_amr.storage.blobs import segment_chunks, write_segments
from airflow_amr.storage.filesystems import LOCAL
from airflow_amr.support.signing import Envelope
from tests.bench import WORD_COUNT, Bench, prose
from tests.fuzzing import edited, edits

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.just("0" * 64),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with Bench(tmp_path_factory.mktemp("fuzz")) as bench:
        bench.word_count(prose(30, vocabulary=12))
        job_id = bench.submit(f"{WORD_COUNT} -combiner 'python3 reducer.py'")
        run_tasks(bench.amr, job_id)
        yield TrackedJob(bench.amr, job_id)


@settings(max_examples=400, suppress_health_check=[HealthCheck.too_slow])
@given(
    st.sampled_from([("m-00000", 0), ("m-00000", 1), ("r-00000", 0)]),
    st.sampled_from(["output", "spans", "units", "rows"]),
    edits,
    st.integers(0, 2**53 - 1),
)
def test_output_and_spans_that_match_their_receipt(job, which, field, changes, number):
    task, index = which
    order, stages = job.order(job.attempts[task][0]), job.attempts[task][0].receipt.stages
    honest, mapped = (open_result(LOCAL, order.job, order.folder, stages[at]) for at in (index, 0))
    with tempfile.TemporaryDirectory() as name:

        def rewrite(segments, name_of_field):
            pieces = [b"".join(segment_chunks(LOCAL, segment)) for segment in segments]
            pieces[0] = edited(pieces[0], changes) if field == name_of_field else pieces[0]
            return write_segments(Path(name), [[piece] for piece in pieces])

        spans = {reading: rewrite([segment], "spans")[0] for reading, segment in honest.spans().items()}
        claim = replace(honest.receipt, output=rewrite(honest.segments(), "output"), spans=spans)
        if field in ("units", "rows"):
            claim = replace(claim, **{field: number})
        source = stage_input(LOCAL, order, claim.stage, mapped, Path(name))
        try:
            scan = Scan(LOCAL, order, Result(name, claim), source, "seed", 5, Path(name))
        except MalformedError:
            assert claim != honest.receipt
        else:
            assert (claim.units, claim.rows) == (honest.receipt.units, honest.receipt.rows)
            assert same_rows(order.job, honest, Result(name, claim)) or field == "output"
            assert all(len(np.concatenate([*column, []])) for column in scan.provenance(None).values())


def _replace_somewhere(tree, path, value):
    keys = list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else []
    if not path or not keys:
        return value
    key = keys[path[0] % len(keys)]
    tree[key] = _replace_somewhere(tree[key], path[1:], value)
    return tree


@settings(max_examples=400)
@given(st.none() | edits, st.lists(st.integers(0, 20), max_size=5), json_values)
def test_receipts(job, changes, path, value):
    attempt = job.attempts["m-00000"][0]
    order = job.order(attempt)
    sealed = Path(order.folder, attempt.receipt_digest).read_bytes()
    envelope = msgspec.json.decode(sealed, type=Envelope)
    statement = _replace_somewhere(json.loads(envelope.payload), [3, *path], value)
    sealed = (
        edited(sealed, changes)
        if changes
        else msgspec.json.encode(replace(envelope, payload=json.dumps(statement).encode()))
    )
    (blob,) = write_segments(Path(order.folder), [[sealed]])
    with contextlib.suppress(DamagedError):
        receipt = pin(LOCAL, order, attempt.worker, blob.digest, [])[1]
        assert (receipt.attempt, receipt.order) == (order.attempt, attempt.receipt.order)
        assert receipt.failure or [stage.stage for stage in receipt.stages] == ["map", "combine"]


def test_a_receipt_over_the_limit_is_refused(job):
    attempt = job.attempts["m-00000"][0]
    order = job.order(attempt)
    padded = Path(order.folder, attempt.receipt_digest).read_bytes().ljust(MAX_RECEIPT_BYTES + 1)
    (blob,) = write_segments(Path(order.folder), [[padded]])
    with pytest.raises(DamagedError, match="larger than the limit"):
        pin(LOCAL, order, attempt.worker, blob.digest, [])
