"""The REST interfaces of the ResourceManager, a job's master and the history server."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import requests

from airflow_amr.engines.hadoop.client import history_server, resource_managers, uses_kerberos
from airflow_amr.model.errors import OutageError, UsageError
from airflow_amr.storage.webhdfs import new_session

_TIMEOUT_SECONDS = (5, 30)


class _Reply(msgspec.Struct, rename="camel"):
    pass


class Node(_Reply):
    host: str = msgspec.field(name="nodeHostName")
    rack: str
    used_mb: int = msgspec.field(name="usedMemoryMB")
    free_mb: int = msgspec.field(name="availMemoryMB")
    num_containers: int = 0
    node_labels: list[str] | str = ""

    @property
    def memory_mb(self) -> int:
        return self.used_mb + self.free_mb

    @property
    def label(self) -> str:
        return "".join(self.node_labels)


class _Request(_Reply):
    num_containers: int = 0


class Application(_Reply):
    id: str
    state: str
    started_time: int
    tracking_url: str = ""
    diagnostics: str = ""
    application_tags: str = ""
    master_node_id: str = ""
    running_containers: int = 0
    progress: float = 0
    user: str = ""
    resource_requests: list[_Request] | _Request = []

    @property
    def is_waiting_for_room(self) -> bool:
        """Whether its master is all that runs, and has asked for more. One that is starting or ending has not."""
        requests = self.resource_requests if isinstance(self.resource_requests, list) else [self.resource_requests]
        return self.running_containers == 1 and any(request.num_containers for request in requests)

    @property
    def tags(self) -> list[str]:
        return self.application_tags.split(",")

    @property
    def master_host(self) -> str:
        return self.master_node_id.rpartition(":")[0]

    @property
    def job(self) -> str:
        return self.id.replace("application", "job")

    @property
    def is_live(self) -> bool:
        return self.state not in ("FINISHED", "FAILED", "KILLED")


class Task(_Reply):
    id: Annotated[str, msgspec.Meta(pattern=r"\Atask_[0-9_]+_[mr]_[0-9]{1,9}\Z")]
    state: str
    successful_attempt: str = ""
    status: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in ("SUCCEEDED", "FAILED")

    @property
    def number(self) -> int:
        return int(self.id.rpartition("_")[2])


class Attempt(_Reply):
    id: str
    state: str
    start_time: int = 0
    finish_time: int = 0
    node_http_address: str = ""
    status: str = ""
    diagnostics: str = ""

    @property
    def host(self) -> str:
        return self.node_http_address.rpartition(":")[0]


class _MasterAttempt(_Reply):
    blacklisted_nodes: str = ""


R = TypeVar("R", bound=_Reply)


def _listed(reply: Any, outer: str, inner: str, kind: type[R]) -> list[R]:
    """Hadoop writes an empty list as null or not at all, and at times a list of one as its only item."""
    items = (reply.get(outer) or {}).get(inner) or []
    return msgspec.convert(items if isinstance(items, list) else [items], list[kind], strict=False)  # type: ignore[valid-type]


class Yarn:
    def __init__(self, site: Mapping[str, str], user: str, ca_bundle: str) -> None:
        self._managers = resource_managers(site)
        self._history = history_server(site)
        self._session = new_session(uses_kerberos(site), ca_bundle or True)
        self._session.headers["Accept"] = "application/json"
        self._identity = {} if uses_kerberos(site) else {"user.name": user}

    def nodes(self) -> list[Node]:
        return _listed(self._ask_manager("GET", "nodes", states="RUNNING"), "nodes", "node", Node)

    def applications(self, tag: str) -> list[Application]:
        return self._applications(applicationTags=tag)

    def running_jobs(self) -> list[Application]:
        return self._applications(states="RUNNING", applicationTypes="MAPREDUCE")

    def _applications(self, **query: str) -> list[Application]:
        """Oldest first."""
        found = _listed(self._ask_manager("GET", "apps", None, **query), "apps", "app", Application)
        return sorted(found, key=lambda application: application.started_time)

    def blacklist(self, application: Application) -> set[str]:
        """The hosts that the job's present master has stopped using."""
        reply = self._ask_manager("GET", f"apps/{application.id}/appattempts")
        masters = _listed(reply, "appAttempts", "appAttempt", _MasterAttempt)
        return {host.strip() for master in masters[-1:] for host in master.blacklisted_nodes.split(",")}

    def kill(self, application: Application) -> None:
        self._ask_manager("PUT", f"apps/{application.id}/state", {"state": "KILLED"})

    def tasks(self, application: Application, kind: Literal["m", "r"]) -> list[Task]:
        """Its maps or its reduces. Empty while the master is starting or ending, and for a job that left no history."""
        return self._job_list(application, "tasks", "task", Task, "tasks", type=kind)

    def attempts(self, application: Application, task: Task) -> list[Attempt]:
        return self._job_list(application, "taskAttempts", "taskAttempt", Attempt, f"tasks/{task.id}/attempts")

    def _job_list(
        self, application: Application, outer: str, inner: str, kind: type[R], path: str, **query: str
    ) -> list[R]:
        """In a trial the master runs on the suspect, so an answer that makes no sense counts as none."""
        try:
            return _listed(self._ask_about_job(application, path, **query), outer, inner, kind)
        except (msgspec.ValidationError, requests.JSONDecodeError, AttributeError, RecursionError):
            return []

    def _ask_manager(self, method: str, path: str, body: object = None, **query: str) -> Any:
        failures = []
        for manager in self._managers:
            try:
                reply = self._send(method, f"{manager}/ws/v1/cluster/{path}", body, query)
                if reply.status_code in (401, 403):
                    raise UsageError(f"The ResourceManager at {manager} refused {method} {path}: {reply.reason}.")
                if reply.status_code in (200, 202):  # A standby one redirects.
                    self._managers = sorted(self._managers, key=lambda other: other != manager)
                    return reply.json()
                failures.append(f"{manager} answered {reply.status_code} {reply.reason}")
            except requests.RequestException as error:
                failures.append(f"{manager}: {type(error).__name__}")
        raise OutageError(f"Cannot reach the ResourceManager ({'; '.join(failures)}). Is YARN running?")

    def _ask_about_job(self, application: Application, path: str, **query: str) -> Any:
        """The live master is asked first because history files belong to the job's user, whom workers act as."""
        if application.is_live:
            if application.state != "RUNNING":
                return {}
            base = f"{application.tracking_url.rstrip('/')}/ws/v1/mapreduce"
        else:
            base = f"{self._history}/ws/v1/history/mapreduce"
        try:
            reply = self._send("GET", f"{base}/jobs/{application.job}/{path}", None, query)
        except requests.RequestException as error:
            if application.state in ("RUNNING", "FAILED", "KILLED"):
                return {}
            raise OutageError(f"Cannot reach the history server at {self._history}. Is it running?") from error
        if reply.status_code in (401, 403):
            raise UsageError(f"{base} would not show {application.job}: {reply.reason}. Check the job's view ACL.")
        return reply.json() if reply.status_code == 200 and "json" in reply.headers.get("Content-Type", "") else {}

    def _send(self, method: str, url: str, body: object, query: dict[str, str]) -> requests.Response:
        return self._session.request(
            method, url, params=self._identity | query, json=body, timeout=_TIMEOUT_SECONDS, allow_redirects=False
        )
