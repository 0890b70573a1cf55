import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_amr.functions import batch
from tests.runtime.functions.running import findings, run
from tools.cluster.layout import STORAGE

pytestmark = pytest.mark.cluster


def test_functions_run_from_the_pack_on_parquet_in_hdfs(bench):
    def mapper(_, row):
        yield row["name"], row["size"]

    @batch
    def reducer(rows):
        return rows.group_by(["source_row", "key"]).aggregate([("value", "sum")])

    with STORAGE.open_write(f"{bench.data}/in.txt") as file:
        pq.write_table(pa.table({"name": ["a\tb", "c", "a\tb"], "size": [1, 2, 4]}), file)
    options = "-inputformat parquet -outputformat parquet -D 'amr.output.schema=name string, size int64'"

    report = run(bench, bench.command(options), mapper=mapper, reducer=reducer)

    assert {exact for _, _, exact in findings(report)} == {True}
    (part,) = bench.parts().values()
    assert pq.read_table(io.BytesIO(part)).to_pydict() == {"name": ["a\tb", "c"], "size": [5, 2]}
