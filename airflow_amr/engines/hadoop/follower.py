"""Follows one wave: from Hadoop's record of its tasks to the attempts that have ended, or to why it can never end."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from airflow_amr.engines import Ended, Wave, WaveStatus
from airflow_amr.engines.hadoop import standby
from airflow_amr.engines.hadoop.containers import (
    MAX_REASON_CHARACTERS,
    Outcome,
    answer_request,
    read_report,
    request_in,
    share_out,
)
from airflow_amr.engines.hadoop.wave_properties import WAVE_TAG, container_mb, eligible_nodes, master_mb
from airflow_amr.engines.hadoop.yarn import Application, Attempt, Node, Task, Yarn
from airflow_amr.model.errors import OutageError
from airflow_amr.model.job import Order
from airflow_amr.storage.filesystems import Storage

log = logging.getLogger(__name__)

_ROUND_SECONDS = 5
"""How often to log progress and look for hosts."""
_GRACE_SECONDS = 20
"""How long nodes may take to rejoin a restarted ResourceManager, and history to appear."""
_ONE_HOST_GRACE_SECONDS = 60
"""On a busy cluster, any one host is often full for a while."""
_OUTAGE_SECONDS = 60
_SETTLE_SECONDS = 0.5

_MOST_QUEUED_MINUTES = 10
"""For a wave on one host that has the memory, but is held up by something else, such as cores or its queue."""


class Follower:
    def __init__(
        self,
        wave: Wave,
        yarn: Yarn,
        storage: Storage,
        credentials_key: bytes | None,
        why_stuck: Callable[[Application], str | None],
        kill: Callable[[Application], None],
    ) -> None:
        self._storage, self._work, self._credentials_key = storage, wave.orders[0].job.work, credentials_key
        self._answered: set[str] = set()
        self._stuck_since: float | None = None
        self._wave, self._yarn, self._why_stuck, self._kill = wave, yarn, why_stuck, kill
        self._ended: dict[int, list[Ended]] = {}
        self._status = WaveStatus((), done=False)
        self._began = self._last_round = self._last_answer = time.monotonic()
        self._next_poll = 0.0
        self._said = ""
        self._tracked = False
        self._application: Application | None = None
        self._last_change = 0.0

    @property
    def done(self) -> bool:
        return self._status.done

    def poll(self) -> WaveStatus:
        """The longer that a wave has run, the less often the cluster is asked: waiting adds 2% at most."""
        now = time.monotonic()
        if not self.done and now >= self._next_poll:
            reason = self._check_through_outages()
            ended = tuple(each for batch in self._ended.values() for each in batch)
            self._status = WaveStatus(ended, done=reason is not None, reason=reason or "")
            self._next_poll = now + min((now - self._began) / 50, 10)
        return self._status

    def _check_through_outages(self) -> str | None:
        """A job outlives a ResourceManager's failover, and so should whoever follows it."""
        try:
            reason = self._check()
        except (OutageError, OSError) as error:
            if time.monotonic() - self._last_answer <= _OUTAGE_SECONDS:
                return None
            if isinstance(error, OutageError):
                raise
            raise OutageError(f"Cannot use the job's work folder: {error}. Is HDFS running?") from error
        self._last_answer = time.monotonic()
        return reason

    def _check(self) -> str | None:
        """Take in what has ended. None while more may; else why any other attempt is lost."""
        applications = self._yarn.applications(self._wave.id)
        if not applications:
            return "The ResourceManager has no record of the application that ran these tasks."
        application = applications[-1]
        if application.tracking_url and not self._tracked:
            log.info("%s: tracking URL %s", application.id, application.tracking_url)
            self._tracked = True
        is_round = time.monotonic() - self._last_round >= _ROUND_SECONDS
        if application != self._application:
            self._application, self._last_change = application, time.monotonic()
        # A question through the proxy is costly, and a task's end shows in its application's progress or containers.
        # A request for the credentials does not.
        is_quiet = time.monotonic() - self._last_change > _SETTLE_SECONDS and not self._credentials_key
        if application.is_live and is_quiet and not is_round:
            return None
        tasks = self._yarn.tasks(application, "r" if standby.is_tag(self._wave.id) else "m")
        if self._credentials_key and application.is_live:
            self._answer_requests(application, tasks, self._credentials_key)
        unseen = set(range(len(tasks))) - self._ended.keys()
        finished = [task for task in tasks if task.has_ended and task.number in unseen]
        if finished:
            batches = share_out(self._as_shipped(), len(tasks))
            for task in finished:
                self._record_ended(application, task, batches[task.number])
        if tasks and len(self._ended) == len(tasks):
            return ""
        if application.state == "FINISHED" and not tasks and not self._stuck_for(_GRACE_SECONDS):
            return None
        if not application.is_live:
            unrecorded = "" if tasks else " The history server has no record of it."
            return f"{application.id} is {application.state}.{unrecorded} {application.diagnostics}".strip()
        if is_round:
            self._last_round = time.monotonic()
            self._log_progress(application, tasks)
            return self._end_if_stuck(application)
        return None

    def _answer_requests(self, application: Application, tasks: Sequence[Task], key: bytes) -> None:
        for task in tasks:
            request = request_in(task.status)
            if not request or request in self._answered or task.has_ended:
                continue
            for attempt in self._yarn.attempts(application, task):
                host = self._host(application, attempt)
                if request_in(attempt.status) == request and host and host not in self._wave.avoid:
                    answer_request(self._storage, self._work, request, key)
                    self._answered.add(request)

    def _host(self, application: Application, attempt: Attempt) -> str:
        """A master that runs the task itself is the worker, so only the ResourceManager may say where that is."""
        return application.master_host if self._wave.on else attempt.host

    def _as_shipped(self) -> Sequence[Order]:
        orders = self._wave.orders
        return [replace(order, segments=()) for order in orders] if standby.is_tag(self._wave.id) else orders

    def _record_ended(self, application: Application, task: Task, orders: Sequence[Order]) -> None:
        attempts = sorted(self._yarn.attempts(application, task), key=lambda attempt: attempt.finish_time)
        failed = [each for each in attempts if each.state != "SUCCEEDED" and each.host not in self._wave.avoid]
        if task.state == "SUCCEEDED":
            record = next((attempt for attempt in attempts if attempt.id == task.successful_attempt), None)
        else:
            record = next(reversed(failed or attempts), None)
        if record is None:  # The master ended between the two questions. History will tell.
            return
        for attempt in failed:
            log.info("Hadoop's %s on %s is %s: %s", attempt.id, attempt.host, attempt.state, _diagnosis(attempt))
        host = self._host(application, record)
        if task.state == "SUCCEEDED" and record.host != host:
            reason = (
                f"The task had to run inside its ApplicationMaster on {host}, but ran on {record.host}. "
                "Check that the cluster lets jobs set mapreduce.job.ubertask.enable."
            )
            outcomes = [Outcome(reason=reason)] * len(orders)
        elif task.state == "SUCCEEDED":
            outcomes = read_report(self._storage, self._work, record.status, len(orders))
        else:
            outcomes = [Outcome(reason=_diagnosis(record))] * len(orders)
        times = (record.start_time / 1000 or None, record.finish_time / 1000 or None)
        self._ended[task.number] = [
            Ended(order.attempt, host, outcome.receipt, outcome.reason, *times)
            for order, outcome in zip(orders, outcomes, strict=True)
        ]

    def _log_progress(self, application: Application, tasks: Sequence[Task]) -> None:
        if tasks:
            running = sum(task.state == "RUNNING" for task in tasks)
            ended = sum(map(len, self._ended.values()))
            progress = f"{ended} of {len(self._wave.orders)} tasks have ended; {running} containers are running"
        else:
            progress = f"{application.state} {application.diagnostics}".strip()
        if progress != self._said:
            log.info("%s: %s", application.id, progress)
            self._said = progress

    def _end_if_stuck(self, application: Application) -> str | None:
        reason = self._why_stuck(application)
        if not reason:
            self._stuck_since = None
        if not reason or not self._stuck_for(_ONE_HOST_GRACE_SECONDS if self._wave.on else _GRACE_SECONDS):
            return None
        self._kill(application)
        return reason

    def _stuck_for(self, seconds: float) -> bool:
        """Counted from the first sight of it, so that after a pause in polling one glimpse is not enough."""
        self._stuck_since = self._stuck_since or time.monotonic()
        return time.monotonic() - self._stuck_since >= seconds


def _diagnosis(attempt: Attempt) -> str:
    lines = [line for line in attempt.diagnostics.splitlines() if line.strip() and not line.startswith("\tat ")]
    return " ".join(lines)[:MAX_REASON_CHARACTERS]


def why_stuck(
    wave: Wave, application: Application, yarn: Yarn, chosen: Mapping[str, str], site: Mapping[str, str]
) -> str | None:
    """None if the wave can make progress, even if only once other jobs have."""
    eligible = eligible_nodes(yarn.nodes(), wave, {**site, **chosen})
    if wave.on:
        return _why_not_placed(wave, application, eligible, chosen, site)
    # Without excluded hosts, Hadoop ignores a blacklist that has grown too long.
    blacklist = yarn.blacklist(application) if wave.avoid else set()
    usable = [node for node in eligible if node.host not in blacklist]
    if not usable:
        return no_host_left(wave, [node.host for node in eligible])
    if not application.is_waiting_for_room:
        return None
    needed_mb = container_mb(wave, chosen, site, eligible)
    if any(node.free_mb >= needed_mb for node in usable) or not should_give_way(
        application, usable, yarn.running_jobs()
    ):
        return None
    hosts = ", ".join(sorted(node.host for node in usable))
    return (
        f"No host has room for a container of {needed_mb} MB, because ApplicationMasters that are waiting for room "
        f"themselves have filled {hosts}. Run fewer jobs at once."
    )


def _why_not_placed(
    wave: Wave, application: Application, nodes: Sequence[Node], chosen: Mapping[str, str], site: Mapping[str, str]
) -> str | None:
    """For a wave on one host, which gives up rather than wait for whatever fills that host."""
    if not nodes:
        return no_host_left(wave)
    if application.running_containers > 0:
        return None
    needed_mb = master_mb(container_mb(wave, chosen, site, nodes), site, nodes)
    if all(node.free_mb < needed_mb for node in nodes):
        return f"{wave.on} has no room for a container of {needed_mb} MB, since other applications have filled it."
    if time.time() - application.started_time / 1000 > _MOST_QUEUED_MINUTES * 60:
        return f"YARN started nothing on {wave.on} in {_MOST_QUEUED_MINUTES} minutes. {application.diagnostics}".strip()
    return None


def should_give_way(application: Application, nodes: Sequence[Node], running: Sequence[Application]) -> bool:
    """Whether the nodes hold nothing but idle masters, and this is the youngest wave among them."""
    hosts = {node.host for node in nodes}
    idle = [
        each
        for each in running
        if each.is_waiting_for_room and (each.master_host in hosts or each.id == application.id)
    ]
    masters = Counter(each.master_host for each in idle)
    waves = [each.id for each in idle if WAVE_TAG in each.tags]
    return all(node.num_containers <= masters[node.host] for node in nodes) and waves[-1:] == [application.id]


def no_host_left(wave: Wave, failing: Collection[str] = ()) -> str:
    if wave.on:
        return f"{wave.on} has no running NodeManager that this job may use."
    causes = [("Excluded from these tasks", wave.avoid), ("Containers failed on", failing)]
    named = "".join(f" {cause}: {', '.join(sorted(hosts))}." for cause, hosts in causes if hosts)
    return f"No host is left for this job.{named} No other NodeManager that it may use is running."
