import time

import pytest
import requests

from airflow_amr.engines import Wave
from airflow_amr.engines.hadoop.pack import own_pack_info, ship, unused_packs
from airflow_amr.model.job import Order
from airflow_amr.storage import filesystems
from tests.engines.hadoop.support import JOB
from tools.cluster.layout import STORAGE

pytestmark = pytest.mark.cluster


def age(url, days):
    then = int((time.time() - days * 86400) * 1000)
    query = {"op": "SETTIMES", "modificationtime": then, "user.name": filesystems.login_user()}
    path = filesystems.split_origin(url)[1]
    requests.put(f"http://localhost:9870/webhdfs/v1{path}", params=query, timeout=30).raise_for_status()


def test_a_pack_is_unused_once_no_wave_has_had_it_for_the_retention_period_and_a_week(bench, data):
    folder = f"{data}/cluster"
    current = f"pack-{own_pack_info().digest}"
    for name, days in {current: 40, "pack-0a": 40, "pack-0a.1f": 40, "pack-0b": 8, "pack-0c": 6, "notes": 40}.items():
        with STORAGE.open_write(f"{folder}/{name}/pack.tar"):
            pass
        age(f"{folder}/{name}", days)
    ship(STORAGE, Wave("w", (Order(JOB, "m-00000", 0),)), [], [], bench.amr.settings.cluster, data, bench.folder)
    assert unused_packs(STORAGE, data, 30) == [f"{folder}/pack-0a", f"{folder}/pack-0a.1f"]
    assert unused_packs(STORAGE, data, 0) == [f"{folder}/pack-0a", f"{folder}/pack-0a.1f", f"{folder}/pack-0b"]
