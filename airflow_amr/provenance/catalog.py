"""Finds the published jobs that a trace passes through. The ledger is opened only for what the files cannot say."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from airflow_amr.model.job import InputFile
from airflow_amr.model.manifest import folder_of_dataset
from airflow_amr.model.recipe import Recipe
from airflow_amr.provenance.answer import File, JobInfo
from airflow_amr.provenance.published import PublishedJob
from airflow_amr.storage.datasets import find_dataset, read_dataset
from airflow_amr.storage.filesystems import Storage, real_url

if TYPE_CHECKING:
    from airflow_amr.ledger.database import Ledger
    from airflow_amr.ledger.datasets import DatasetRecord


def side_file_names(path: str) -> set[str]:
    """What a file or its dataset is called as a side file. A manifest of version 1 has no more than that."""
    return {each.rpartition("/")[2] for each in (path, folder_of_dataset(path))}


class JobCatalog:
    """It caches what it finds, so each trace needs a new one."""

    def __init__(self, storage: Storage, ledger: Callable[[], "Ledger"]) -> None:
        self.storage, self._ledger = storage, ledger
        self._by_digest: dict[str, PublishedJob | None] = {}
        self.at = cache(self._at)

    def _at(self, output: str) -> PublishedJob | None:
        dataset = find_dataset(self.storage, output)
        if dataset and not self._by_digest.get(dataset.digest):
            self._by_digest[dataset.digest] = PublishedJob(self.storage, dataset, self._recipe)
        return dataset and self._by_digest[dataset.digest]

    def holding(self, url: str) -> tuple[PublishedJob, int] | None:
        """The job whose part is at this URL now, and the index of the part."""
        folder, _, name = real_url(url).rpartition("/")
        job = self.at(folder) if name.startswith("part-") else None
        names = [part.name for part in job.manifest.parts] if job else []
        return (job, names.index(name)) if job and name in names else None

    def producer_of(self, file: InputFile) -> PublishedJob | None:
        """The job that published an input file, as it was when it was read. None if its provenance is gone."""
        if file.dataset not in self._by_digest:
            self.holding(file.url)
        if file.dataset not in self._by_digest:
            record = self.record(file.dataset)
            self._by_digest[file.dataset] = self.open(record) if record else None
        return self._by_digest[file.dataset]

    def may_show(self, file: File, allow: Callable[[JobInfo], bool]) -> bool:
        """An input file that another job published is that job's to show too."""
        if file.side == "output" or not (read := file.job.inputs[file.number].file).dataset:
            return True
        if producer := self.producer_of(read):
            return allow(JobInfo.of(producer))
        record = self.record(read.dataset)
        return not record or allow(self.summary(record.job_id))

    def record(self, name: str) -> "DatasetRecord | None":
        """By a dataset's digest or its job's id."""
        from airflow_amr.ledger import datasets

        with self._ledger().reading() as db:
            return datasets.named(db, name)

    def open(self, record: "DatasetRecord") -> PublishedJob | None:
        if not self._by_digest.get(record.digest):
            dataset = read_dataset(self.storage, record.metadata_folder) if record.metadata_folder else None
            if dataset and dataset.digest == record.digest:
                self._by_digest[record.digest] = PublishedJob(
                    self.storage, dataset, self._recipe, replaced=record.replaced is not None
                )
        return self._by_digest.get(record.digest)

    def readers(self, dataset: str = "", url: str = "", *, any_version: bool = False) -> list["DatasetRecord"]:
        """What was made from a dataset, or from a file that is in none, or with a folder above it as a side file."""
        from airflow_amr.ledger import datasets

        paths = set()
        if url:
            real = real_url(url)
            paths = {real[:end] for end in range(1, len(real)) if real[end] == "/"} | side_file_names(real)
            paths |= {url, real} if any_version or not dataset else set()
        with self._ledger().reading() as db:
            found = [*(datasets.made_from(db, dataset) if dataset else ()), *datasets.made_from_file(db, paths)]
        return list(dict.fromkeys(found))

    def _recipe(self, job_id: str) -> Recipe:
        from airflow_amr.ledger import jobs

        with self._ledger().reading() as db:
            return jobs.get(db, job_id).plan.job.recipe

    def summary(self, job_id: str) -> JobInfo:
        """From the ledger, since the job's manifest may be gone."""
        from airflow_amr.ledger import jobs

        with self._ledger().reading() as db:
            record = jobs.get(db, job_id)
        return JobInfo(job_id, record.plan.name, record.plan.owner, record.dataset, record.plan.output, replaced=True)
