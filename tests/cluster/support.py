"""A slice on the cluster, and a look at the cluster that does not go through the engine."""

import secrets
import shutil

import requests

from airflow_amr.driver.loop import finish
from airflow_amr.engines.hadoop.client import write_properties
from airflow_amr.ledger import workers
from airflow_amr.storage.hadoop_site import UMASK, read_site
from tests.bench import Bench
from tools.cluster.layout import STORAGE

MAP_ONLY = "-mapper 'python3 mapper.py' -files mapper.py -numReduceTasks 0"
MAP_REDUCE = "-mapper 'python3 mapper.py' -reducer 'python3 reducer.py' -files mapper.py,reducer.py -numReduceTasks 2"


class ClusterBench(Bench):
    """Programs are in a local folder, and data in a new one on HDFS. Every slice shares a root, and so a pack."""

    def __init__(self, folder, data, root="hdfs://localhost:8020/tmp/amr-tests", **settings):
        super().__init__(folder, engine="hadoop", root=root, **settings)
        self.data, self.tag = data, f"test-{secrets.token_hex(4)}"

    def put(self, text, name="in.txt"):
        with self.amr.storage.open_write(f"{self.data}/{name}") as file:
            file.write(text.encode())

    def command(self, programs, output="out", properties=()):
        defined = " ".join(f"-D {each}" for each in (f"mapreduce.job.tags={self.tag}", *properties))
        return f"{defined} {programs} -input {self.data}/in.txt -output {self.data}/{output}"

    def start(self, command, **options):
        """Submit a job's first wave, and return the job's id."""
        job_id = self.submit(command, **options)
        assert not finish(self.amr, job_id, detach=True)
        return job_id

    def parts(self, output="out"):
        parts = {}
        for name in STORAGE.list_names(f"{self.data}/{output}"):
            if name.startswith("part-"):
                with STORAGE.open_read(f"{self.data}/{output}/{name}") as file:
                    parts[name] = file.read()
        return parts

    def applications(self):
        """This bench's, oldest first."""
        found = ask(f"http://localhost:8088/ws/v1/cluster/apps?applicationTags={self.tag}")["apps"].get("app", [])
        return sorted(found, key=lambda application: application["id"])

    def quarantine(self, *hosts):
        with self.amr.ledger.writing() as db:
            for host in hosts:
                workers.set_standing(db, host, "quarantined", "test", "for the test")

    def standings(self):
        with self.amr.ledger.reading() as db:
            return workers.standings(db)


def ask(url):
    return requests.get(url, timeout=30).json()


def site_with_umask(cluster, folder, umask):
    """A copy of the cluster's configuration."""
    copy = shutil.copytree(cluster.conf, folder / "site")
    write_properties(copy / "core-site.xml", read_site(copy, {UMASK: f"{umask:03o}"}))
    return str(copy)


def modes(url):
    """Of everything below a folder."""
    filesystem, path = STORAGE.locate(url)
    found = filesystem.find(path, withdirs=True, detail=True)
    return {name.removeprefix(f"{path}/"): info["mode"] for name, info in found.items() if name != path}


def master_host(application):
    return application["amHostHttpAddress"].partition(":")[0]
