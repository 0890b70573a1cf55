"""The tasks that audit a job, reroute its bad work and publish it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator

from airflow_amr.model.errors import AmrError, OutageError, UsageError
from airflow_amr.model.value import ROLES
from airflow_amr.model.verdict import Policy
from airflow_amr.operators.base import SliceOperator
from airflow_amr.operators.policy import (
    DEFAULT,
    Notifier,
    Replay,
    check_unrendered_policy,
    deadline_seconds,
    notifiers_in,
    policy_of,
    setting,
)
from airflow_amr.operators.ticket import Ticket, read_tickets

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_amr.slice.slice import Slice

MAX_SHARDS = 1024
_SHARED_WITH_SHARDS = (
    *("queue", "pool", "pool_slots", "executor", "executor_config", "run_as_user", "priority_weight", "owner"),
    *("retries", "retry_delay", "execution_timeout", "on_failure_callback"),
)


class _AuditingOperator(SliceOperator):
    template_fields: Sequence[str] = ("job", "accountability", "tamper_rate", "amr_conn_id")
    ui_color = "#d7ecd9"

    def __init__(
        self,
        *,
        job: BaseOperator | MappedOperator | XComArg,
        accountability: float | str = DEFAULT.accountability,
        tamper_rate: float | str = DEFAULT.tamper_rate,
        replay: Replay | None = None,
        deadline: timedelta | float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job: Any = job.output if isinstance(job, BaseOperator | MappedOperator) else job
        self.accountability, self.tamper_rate, self.replay = accountability, tamper_rate, replay
        self.deadline = deadline
        self.amr_conn_id = kwargs.get("amr_conn_id")  # the job's own slice wins over default_args
        check_unrendered_policy(accountability, tamper_rate, replay)
        deadline_seconds(deadline)

    def _policy(self, amr: Slice, ticket: Ticket, context: Context) -> Policy:
        """From the DAG as it is now, so that an audit that is cleared follows a change to it."""
        from airflow_amr.ledger import jobs
        from airflow_amr.slice.submission import refuse_unconfinable

        ticket.check_ledger(amr)
        with amr.ledger.reading() as db:
            record = jobs.get(db, ticket.job)
        job = context["dag"].task_dict.get(record.plan.owner.task_id)
        # Only a mapped job's instances differ in what the DAG does not show.
        first = record.policy if isinstance(job, MappedOperator) else None
        replays = (self.replay, setting(job, "replay"), first and {stage: first.mode(stage) for stage in ROLES})
        policy = policy_of(self.accountability, self.tamper_rate, *replays, slice_replay=amr.settings.replay)
        if record.state != "published":  # this may be another machine than the one that submitted the job
            refuse_unconfinable(record.plan.job.recipe, policy)
        return policy


class AuditShardOperator(_AuditingOperator):
    """Audits one share of a job's tasks. `AuditOperator(shards=N)` adds these."""

    def __init__(self, *, shard: int, shards: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shard, self.shards = shard, shards

    def execute(self, context: Context) -> None:
        from airflow_amr.slice.loop import audit_share

        with self._airflow_errors():
            for ticket in read_tickets(self.job):
                with self._slice(self.amr_conn_id or ticket.conn_id) as amr:
                    policy = self._policy(amr, ticket, context)
                    audit_share(
                        amr, ticket.job, policy, self.shard, self.shards, deadline=deadline_seconds(self.deadline)
                    )


class AuditOperator(_AuditingOperator):
    """Audits `job`, has other workers redo what was wrong, and publishes. Returns the published path.

    docs/airflow.md describes each argument.
    """

    def __init__(
        self,
        *,
        job: BaseOperator | MappedOperator | XComArg,
        shards: int = 1,
        on_conviction: Notifier | Sequence[Notifier] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(job=job, **kwargs)
        self.shards, self.on_conviction = shards, on_conviction
        notifiers_in(on_conviction)
        if type(shards) is not int or not 1 <= shards <= MAX_SHARDS:
            raise UsageError(f"shards is {shards!r}; give a whole number from 1 to {MAX_SHARDS:,}.")
        if isinstance(self.job, XComArg):
            _check_job(self.job, self.replay)
        elif not isinstance(self.job, Mapping):  # as a mapped audit is given, when it runs
            raise UsageError(f"job is {job!r}; give the StreamingMapReduceOperator itself.")
        if shards > 1:
            self._add_shards(kwargs["task_id"])

    def _add_shards(self, label: str) -> None:
        if not isinstance(self.job, XComArg) or self.get_closest_mapped_task_group():
            raise UsageError("Airflow cannot map a task twice, so a mapped audit cannot have shards. Leave them out.")
        names = (*self.template_fields, "replay", "deadline", "shards", *_SHARED_WITH_SHARDS)
        shared = {name: getattr(self, name) for name in names}
        shard = AuditShardOperator.partial(task_id=f"{label}_shard", dag=self.dag, task_group=self.task_group, **shared)
        shard.expand(shard=list(range(self.shards))).set_downstream(self)

    def execute(self, context: Context) -> str | list[str]:
        return self._resume(context, "")

    def _resume(self, context: Context, job_id: str) -> str | list[str]:
        from airflow_amr.operators.announcing import describe_outlets

        with self._airflow_errors():
            errors = []
            for ticket in read_tickets(self.job):
                try:
                    self._finish(ticket, context)
                except AmrError as error:  # one instance of a mapped job does not hold back the others
                    if self._killed:
                        raise
                    errors.append(error)
            if errors:
                kind = OutageError if any(isinstance(error, OutageError) for error in errors) else AmrError
                raise kind("\n".join(map(str, errors)))
        describe_outlets(self.outlets, self._reports, context)
        outputs = [report.record.plan.output for report in self._reports]
        return outputs[0] if isinstance(self.job, Mapping) else outputs

    def _finish(self, ticket: Ticket, context: Context) -> None:
        conn_id = self.amr_conn_id or ticket.conn_id
        with self._slice(conn_id) as amr:
            from airflow_amr.slice.loop import finish

            policy = self._policy(amr, ticket, context)
            with self._driving(amr, ticket.job, context, notifiers_in(self.on_conviction)):
                published = self._published = finish(
                    amr, ticket.job, policy, detach=self._detaches(amr), deadline=deadline_seconds(self.deadline)
                )
            if not published:
                self._defer_until_waves_end(amr, conn_id, ticket.job)

    def _stop_detached(self, context: Context) -> None:
        from airflow_amr.slice.loop import stop

        for ticket in read_tickets(self.job):
            with self._slice(self.amr_conn_id or ticket.conn_id, warm=False) as amr:
                stop(amr, ticket.job)


def _check_job(job: XComArg, replay: Replay | None) -> None:
    from airflow_amr.operators.streaming import StreamingMapReduceOperator

    for task, _ in job.iter_references():
        if not issubclass(task.operator_class, StreamingMapReduceOperator):
            raise UsageError(f"The task {task.task_id} is not a StreamingMapReduceOperator, so it cannot be audited.")
        if setting(task, "audit") is False:
            raise UsageError(f"The job {task.task_id} has audit=False. Remove that, or its AuditOperator.")
        if None not in (own := setting(task, "replay"), replay) and policy_of(None, None, own) != policy_of(
            None, None, replay
        ):
            raise UsageError(f"The job {task.task_id} and its audit give different values of replay. Keep one.")


def audits_of(job_task_id: str, dag: Any) -> list[Any]:
    """The audit tasks, mapped or not, that name this job."""

    def named(task: Any) -> set[str]:
        given = [task.partial_kwargs.get("job"), task.expand_input.value] if task.is_mapped else task.job
        return {each.task_id for each, _ in XComArg.iter_xcom_references(given)}

    after = dag.get_task(job_task_id).downstream_list
    return [task for task in after if issubclass(task.operator_class, AuditOperator) and job_task_id in named(task)]
