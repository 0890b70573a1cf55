"""The button on a task's page that leads to its audit."""

from typing import Any
from urllib.parse import quote, urlsplit

from airflow.sdk import BaseOperatorLink, conf


class AuditLink(BaseOperatorLink):
    name = "MapReduce"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        prefix = urlsplit(conf.get("api", "base_url", fallback="")).path.rstrip("/")
        dag, run, task = (quote(name, safe="") for name in (ti_key.dag_id, ti_key.run_id, ti_key.task_id))
        mapped = "" if ti_key.map_index in (None, -1) else f"/mapped/{ti_key.map_index}"
        return f"{prefix}/dags/{dag}/runs/{run}/tasks/{task}{mapped}/plugin/amr-task"
