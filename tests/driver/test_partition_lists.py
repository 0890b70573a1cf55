"""A receipt names its map's list of partitions by digest, so that what is stored does not grow with the reducers."""

import msgspec
import pytest
import sqlalchemy as sa
from msgspec.structs import replace

from airflow_amr.driver.loop import finish, run_tasks
from airflow_amr.ledger import tables
from airflow_amr.model.errors import DamagedError
from airflow_amr.model.receipt import PartitionList
from airflow_amr.model.value import digest_of
from airflow_amr.runtime.stage import open_result
from airflow_amr.storage.filesystems import LOCAL
from benchmarks.attempts import IDENTITY, HonestAttempt
from tests.bench import WORD_COUNT, count_words, prose

TEXT = prose(100)


def test_a_maps_receipt_is_as_small_with_many_reducers_and_its_list_goes_with_the_job(bench):
    bench.write("in.txt", TEXT)
    sizes = []
    for reducers in (2, 40):
        attempt = bench.run(f"-input in.txt -output out{reducers} -numReduceTasks {reducers}").attempts[0]
        sizes.append(len(msgspec.json.encode(attempt.receipt)))
    assert sizes[1] <= sizes[0] + 1  # the output's size may have another digit
    with bench.amr.ledger.reading() as db:
        assert set(db.scalars(sa.select(tables.attempts.c.partitions))) == {None}


def test_a_worker_that_removes_its_list_has_its_map_run_again_and_is_not_blamed(bench):
    bench.word_count(TEXT)
    run_tasks(bench.amr, job_id := bench.submit(WORD_COUNT))
    (listed,) = (bench.home / "work" / job_id / "m-00000.0").glob("*.partitions")
    listed.unlink()
    outcome = finish(bench.amr, job_id)
    assert [each.state for each in outcome.attempts if each.task == "m-00000"] == ["damaged", "passed"]
    assert (outcome.suspects, bench.lines()) == ([], count_words(TEXT))


@pytest.mark.parametrize("flaw", ["not JSON", "one too few", "spaced out", "another size", "too long"])
def test_a_list_that_matches_its_digest_and_not_its_task_is_damage(tmp_path, flaw):
    honest = HonestAttempt.run(tmp_path, "map", IDENTITY, TEXT)
    claim, blobs = honest.receipt.stages[0], honest.results[0].receipt.output
    text = msgspec.json.encode(blobs)
    flawed = {"not JSON": b"[", "one too few": msgspec.json.encode(blobs[1:]), "spaced out": text + b" "}
    text = (flawed | {"too long": text.ljust(10_000)}).get(flaw, text)
    listed = PartitionList(digest_of(text), claim.output_size + (flaw == "another size"))
    (tmp_path / listed.name).write_bytes(text)
    with pytest.raises(DamagedError):
        open_result(LOCAL, honest.order.job, str(tmp_path), replace(claim, partition_list=listed))
