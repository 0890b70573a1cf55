from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from airflow_amr.ledger import tables
from airflow_amr.ledger.database import Ledger, migrate
from airflow_amr.model.errors import UsageError
from airflow_amr.model.manifest import Owner
from tests.bench import Bench

SECRET = "hunter2-hunter2"


def test_the_migrations_build_the_tables_that_a_new_ledger_gets(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.db"
    engine = sa.create_engine(url)
    with engine.begin() as db:
        migrate(db)
        context = MigrationContext.configure(db, opts={"version_table": tables.VERSION_TABLE})
        assert context.get_current_revision() == tables.REVISION
        assert compare_metadata(context, tables.metadata) == []
    engine.dispose()
    ledger = Ledger(url)
    assert len(ledger.id) == 32
    ledger.close()


@pytest.mark.parametrize("rest", [f"p@{SECRET}@127.0.0.1/amr", f"{SECRET}/amr", f"p@a/{SECRET}@127.0.0.1/amr"])
def test_a_mistyped_ledger_url_is_not_quoted(rest):
    with pytest.raises(UsageError, match="cannot be used") as refusal:
        Ledger(f"postgresql+psycopg://etl:{rest}")
    assert SECRET not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgresql", marks=pytest.mark.servers)])
def test_sixteen_backfill_runs_share_a_new_ledger(tmp_path, request, kind):
    ledger_url = request.getfixturevalue("postgres_url") if kind == "postgresql" else ""

    def backfill(day):
        with Bench(tmp_path, ledger_url=ledger_url) as bench:
            bench.write(f"in-{day}.txt", f"day\t{day}\n" * 50)
            owner = Owner("nightly", "copy", f"backfill__{day}")
            bench.run(f"-input in-{day}.txt -output out/{day} -mapper cat", owner=owner)
            return bench.lines(f"out/{day}")

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(backfill, range(16))) == [[b"day\t%d" % day] * 50 for day in range(16)]
    with Bench(tmp_path, ledger_url=ledger_url) as bench:
        with bench.amr.ledger.reading() as db:
            positions = [row.position for row in db.execute(tables.chain.select())]
        assert sorted(positions) == list(range(1, 16 * 7 + 1))  # three receipts and verdicts, and a manifest, each
        checked = bench.cli("verify", "out/15", env={"AMR_LEDGER_URL": ledger_url})
        assert checked.returncode == 0, checked.stdout + checked.stderr
