"""What the operators share: an open slice, errors in Airflow's terms, deferral, and the job's reference in XCom."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn
from urllib.parse import quote, urlsplit

import msgspec
from airflow.sdk import BaseOperator, BaseOperatorLink, conf
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowTaskTimeout,
    TaskDeferralError,
    TaskDeferralTimeout,
)

from airflow_amr.hooks import AmrHook
from airflow_amr.model.errors import AmrError, OutageError, UsageError
from airflow_amr.model.value import Value
from airflow_amr.model.wording import for_operator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_amr.driver.report import Report
    from airflow_amr.slice import Slice


XCOM_KEY = "amr_job"
_VERSION = 1
_COMMIT_GRACE_SECONDS = 60
"""How long a timeout waits for a task whose output is being swapped in, in case storage or a notifier hangs."""


class AuditLink(BaseOperatorLink):
    """The button on a task's page that leads to its audit."""

    name = "MapReduce"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        prefix = urlsplit(conf.get("api", "base_url", fallback="")).path.rstrip("/")
        dag, run, task = (quote(name, safe="") for name in (ti_key.dag_id, ti_key.run_id, ti_key.task_id))
        mapped = "" if ti_key.map_index in (None, -1) else f"/mapped/{ti_key.map_index}"
        return f"{prefix}/dags/{dag}/runs/{run}/tasks/{task}{mapped}/plugin/amr-task"


class JobReference(Value, omit_defaults=False):
    """What a job's task hands to its audit, through XCom."""

    job: str
    ledger: str
    conn_id: str | None
    version: int = _VERSION

    def as_xcom(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self)

    def check_ledger(self, amr: Slice) -> None:
        if amr.ledger.id != self.ledger:
            raise UsageError(
                f"Job {self.job} is in the ledger {self.ledger[:8]}, but this task found the ledger "
                f"{amr.ledger.id[:8]} (its home is {amr.home}). Tasks that run on different machines, as under Celery "
                "or Kubernetes, must share their ledger and files. Add a connection of type amr with a PostgreSQL "
                "ledger_conn_id and a root on shared storage, give its id as amr_conn_id, and clear the job's task."
            )


def read_references(value: Any) -> list[JobReference]:
    """One reference, or those of all the instances of a mapped job."""
    try:
        references = msgspec.convert(list(value) if isinstance(value, Sequence) else [value], list[JobReference])
    except msgspec.ValidationError:
        references = []
    if not references or any(reference.version != _VERSION for reference in references):
        raise UsageError(
            "The job's task has left no job to audit: it failed, was marked a success by hand, or has audit=False. "
            "Clear it, so that it runs."
        )
    return references


def defers_by_default() -> bool:
    return bool(conf.getboolean("operators", "default_deferrable", fallback=False))


class SliceOperator(BaseOperator):
    operator_extra_links = (AuditLink(),)
    publishes_job: ClassVar[bool] = False
    """Whether it is the audit that finishes the job that it is given."""
    retried_errors: tuple[type[AmrError], ...] = (OutageError,)

    def __init__(
        self, *, amr_conn_id: str | None = None, deferrable: bool | None = None, poll_interval: float = 5, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.amr_conn_id, self.poll_interval = amr_conn_id, poll_interval
        self.deferrable = defers_by_default() if deferrable is None else deferrable
        self._amr: Slice | None = None
        self._killed = self._committed = False
        self._ends: float | None = None
        self._reports: tuple[Report, ...] = ()
        self._published: Report | None = None
        """What `finish` returned for the job that is being driven."""

    def on_kill(self) -> None:
        self._killed = True
        if self._amr:
            self._amr.stopping.set()

    @contextmanager
    def _airflow_errors(self) -> Iterator[None]:
        if self.execution_timeout and not self._ends:  # Airflow would count it anew after each deferral
            self._ends = time.time() + self.execution_timeout.total_seconds()
        self._let_commits_outlast_timeout()
        try:
            yield
        except AmrError as error:
            # Airflow never retries a task that a person has ended, so this is for a worker that was shut down.
            retried = self._killed or isinstance(error, self.retried_errors)
            raise (AirflowException if retried else AirflowFailException)(for_operator(str(error))) from None

    def _let_commits_outlast_timeout(self) -> None:
        """Airflow's timeout is an alarm whose handler raises. A task that has published must not fail by it."""
        time_out = signal.getsignal(signal.SIGALRM)
        if not (
            self.execution_timeout and callable(time_out) and threading.current_thread() is threading.main_thread()
        ):
            return

        def on_alarm(number: int, frame: Any) -> None:
            if self._amr:
                self._amr.stopping.set()
            committing = self._amr.committing.is_set() if self._amr else self._committed
            if committing and time.time() < (self._ends or 0) + _COMMIT_GRACE_SECONDS:
                signal.setitimer(signal.ITIMER_REAL, 0.1)  # the task may go on to another job
            else:
                time_out(number, frame)

        signal.signal(signal.SIGALRM, on_alarm)

    @contextmanager
    def _slice(self, conn_id: str | None, *, warm: bool = True) -> Iterator[Slice]:
        with AmrHook(conn_id).get_conn(warm=warm) as self._amr:
            if self._killed:
                self._amr.stopping.set()
            try:
                yield self._amr
            finally:
                self._committed = self._amr.committing.is_set()
                self._amr = None

    @contextmanager
    def _driving(self, amr: Slice, job_id: str, context: Context, notifiers: Any) -> Iterator[None]:
        """However the block ends, what it found is reported, and no job runs on that nobody will come back for."""
        from airflow_amr.driver.loop import stop
        from airflow_amr.driver.report import report
        from airflow_amr.operators.reporting import report_outcome

        self._published = None
        try:
            yield
        except OutageError:
            if _is_last_try(context):
                with suppress(AmrError, OSError):
                    stop(amr, job_id, amr.holder)
            raise
        finally:
            with suppress(OutageError):  # the task's own outcome must stand
                self._reports += (self._published or report(amr, job_id),)
                report_outcome(amr, self._reports[-1], context, notifiers)

    def _detaches(self, amr: Slice) -> bool:
        return self.deferrable and amr.engine.runs_detached

    def _defer_until_waves_end(self, amr: Slice, conn_id: str | None, job_id: str) -> NoReturn:
        from airflow_amr.triggers import WaveTrigger

        self.defer(
            trigger=WaveTrigger(conn_id, job_id, amr.holder, self.poll_interval, self._ends),
            method_name="execute_complete",
            timeout=self._ends and max(self._ends - time.time(), 1),
        )

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        self._ends = event["deadline"]
        if self._ends and time.time() >= self._ends:
            raise TaskDeferralTimeout
        return self._resume(context, event["job_id"])

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralTimeout:  # for which Airflow does not call the trigger's on_kill
            with self._airflow_errors():
                self._stop_detached(context)
            raise AirflowTaskTimeout(f"The job was stopped at its timeout of {self.execution_timeout}.") from None
        except TaskDeferralError:
            if _is_last_try(context):
                with self._airflow_errors():
                    self._stop_detached(context)
            raise

    def _resume(self, context: Context, job_id: str) -> Any:
        raise NotImplementedError

    def _stop_detached(self, context: Context) -> None:
        raise NotImplementedError

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """Airflow asks this of a failed task too."""
        from airflow_amr.operators.openlineage import lineage

        return lineage(self._reports)


def _is_last_try(context: Context) -> bool:
    return bool(context["ti"].try_number > context["ti"].max_tries)
