"""Addresses of our pages and of Airflow's, under whatever path Airflow is served at."""

from urllib.parse import quote, urlencode

from airflow_amr.slice.queries.jobs import JobRow

MOUNT = "/amr"


def _segment(text: str) -> str:
    return quote(text, safe="")


class Links:
    def __init__(self, root: str) -> None:
        """`root` is the path that the pages are mounted at."""
        self.root, self.airflow = root, root.removesuffix(MOUNT)

    def page(self, /, *segments: str, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, doseq=True)
        return f"{self.root}/{'/'.join(map(_segment, segments))}{'?' * bool(given)}{given}"

    def job(self, slice_name: str, job_id: str, *segments: str, **query: object) -> str:
        return self.page("jobs", job_id, *segments, slice=slice_name, **query)

    def worker(self, slice_name: str, worker: str) -> str:
        return self.page("worker", name=worker, slice=slice_name)

    def shared(self, address: str) -> str:
        """One of our pages inside Airflow's frame. Only the top-level view keeps its place in the address bar."""
        return f"{self.airflow}/plugin/amr{address}"

    def run(self, job: JobRow) -> str:
        return f"{self._run(job)}/plugin/amr-run"

    def task(self, job: JobRow, task_id: str) -> str:
        mapped = f"/mapped/{job.map_index}" if job.map_index >= 0 else ""
        return f"{self._run(job)}/tasks/{_segment(task_id)}{mapped}"

    def _run(self, job: JobRow) -> str:
        return f"{self.airflow}/dags/{_segment(job.dag_id)}/runs/{_segment(job.run_id)}"
