"""Standing, evidence and the chain on a real PostgreSQL ledger."""

from pathlib import Path

import pytest

from airflow_amr.ledger import datasets, tables, workers
from airflow_amr.model.errors import MalformedError, OutageError, UsageError
from airflow_amr.publish.verification import check_ledger
from tests.bench import MAPPER, WORD_COUNT, Bench, cheating, prose

pytestmark = pytest.mark.servers


def test_a_conviction_its_reach_and_the_chain(tmp_path, postgres_url):
    with Bench(tmp_path, ledger_url=postgres_url) as bench:
        bench.word_count(prose(400))
        bench.run(WORD_COUNT)
        bench.run("-D mapreduce.job.maps=1 -input out/part-00000 -output derived -mapper cat -numReduceTasks 0")
        bench.word_count(prose(400), cheating(MAPPER, "alter"))
        (cheat,) = bench.run(WORD_COUNT, overwrite=True).convicted

        with bench.amr.ledger.reading() as db:
            listed = {each.name: (each.standing, each.wrong) for each in workers.everyone(db)}
            affected = [Path(each.dataset.output).name for each in datasets.affected_by(db, cheat)]
        assert (listed[cheat], listed["local-0"]) == (("quarantined", 1), ("trusted", 0))
        assert affected == ["out", "derived"]

        length, signed_length = check_ledger(bench.amr, [bench.amr.key.public])
        assert length == signed_length
        with bench.amr.ledger.writing() as db:
            db.execute(tables.chain.delete().where(tables.chain.c.position == length))
        with pytest.raises(MalformedError):
            check_ledger(bench.amr, [bench.amr.key.public])

    with (
        Bench(tmp_path / "tenant", ledger_url=postgres_url) as other,
        pytest.raises(UsageError, match="another signing"),
    ):
        other.word_count("a\n")
        other.run(WORD_COUNT)


def test_a_locked_ledger_says_so_and_is_not_waited_for_once_the_slice_is_stopping(tmp_path, postgres_url):
    with Bench(tmp_path, ledger_url=postgres_url) as holder, Bench(tmp_path, ledger_url=postgres_url) as waiter:
        waiter.amr.stopping.set()
        with (
            holder.amr.ledger.writing(),
            pytest.raises(OutageError, match="is locked by another process"),
            waiter.amr.ledger.writing(),
        ):
            pass
        with waiter.amr.ledger.writing() as db:
            assert db.execute(tables.ledger.select()).one()
