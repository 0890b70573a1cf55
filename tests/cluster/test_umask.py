"""What is written to HDFS is as closed as the site's umask says. Jobs on YARN are in test_publisher.py."""

import pytest

from airflow_amr.storage.hadoop_site import UMASK
from tests.bench import Bench, prose
from tests.cluster.support import MAP_REDUCE, modes, site_with_umask
from tools.cluster.layout import STORAGE

pytestmark = pytest.mark.cluster

WEBHDFS = {"webhdfs": {"endpoints": ["http://localhost:9870"], "serves": "hdfs://localhost:8020"}}


@pytest.mark.parametrize(("umask", "route"), [(0o077, {}), (0o027, WEBHDFS)])
def test_an_embedded_slice_obeys_the_site(tmp_path, cluster, data, umask, route):
    storage = route | {"hdfs": {"config_dir": site_with_umask(cluster, tmp_path, umask)}}
    with Bench(tmp_path, root=f"{data}/amr", storage=storage) as bench:
        bench.word_count(prose(100))
        bench.run(f"{MAP_REDUCE} -input in.txt -output {data}/new/out")
    found = modes(data)
    assert [found[name] for name in ("new", "new/out", "new/out/part-00000")] == [
        mode & ~umask for mode in (0o755, 0o755, 0o644)
    ]
    assert {name: mode for name, mode in found.items() if mode & umask} == {}


def test_an_output_is_closed_to_whoever_its_job_or_the_old_output_keeps_out(tmp_path, data):
    with Bench(tmp_path) as bench:
        bench.word_count(prose(100))
        for definition in (f"-D {UMASK}=027", ""):
            bench.run(f"{definition} {MAP_REDUCE} -input in.txt -output {data}/out", overwrite=True)
            assert STORAGE.mode_of(f"{data}/out") == 0o750
