"""The tasks that audit a job, have its bad work redone and publish it, and the task group of a job and its audit."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, TaskGroup, XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator

from airflow_amr.model.errors import AmrError, OutageError, UsageError
from airflow_amr.model.value import ROLES
from airflow_amr.model.verdict import Policy
from airflow_amr.operators.arguments import (
    DEFAULT,
    Notifier,
    Replay,
    check_unrendered_policy,
    deadline_seconds,
    notifiers_in,
    policy_of,
    setting,
)
from airflow_amr.operators.base import JobReference, SliceOperator, read_references
from airflow_amr.operators.streaming import StreamingMapReduceOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_amr.slice import Slice


MAX_SHARDS = 1024
_SHARED_WITH_SHARDS = (
    *("queue", "pool", "pool_slots", "executor", "executor_config", "run_as_user", "priority_weight", "owner"),
    *("retries", "retry_delay", "execution_timeout", "on_failure_callback"),
)
_FOR_AUDIT = frozenset(("accountability", "tamper_rate", "shards", "deadline", "on_conviction"))
_FOR_JOB = frozenset((*inspect.signature(StreamingMapReduceOperator.__init__).parameters, "trigger_rule", "inlets"))
_FOR_GROUP = {"dag": "dag", "task_group": "parent_group"}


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

    def _policy(self, amr: Slice, reference: JobReference, context: Context) -> Policy:
        """From the DAG as it is now, so that an audit that is cleared follows a change to it."""
        from airflow_amr.driver.submit import refuse_unconfinable
        from airflow_amr.ledger import jobs

        reference.check_ledger(amr)
        with amr.ledger.reading() as db:
            record = jobs.get(db, reference.job)
        job = context["dag"].task_dict.get(record.plan.owner.task_id)
        # Only a mapped job's instances differ in what the DAG does not show.
        first = record.policy if isinstance(job, MappedOperator) else None
        replays = (self.replay, setting(job, "replay"), first and {stage: first.mode(stage) for stage in ROLES})
        policy = policy_of(self.accountability, self.tamper_rate, *replays, default_replay=amr.settings.replay)
        if record.state != "published":  # this may be another machine than the one that submitted the job
            refuse_unconfinable(record.plan.job.recipe, policy)
        return policy


class AuditShardOperator(_AuditingOperator):
    """Audits one share of a job's tasks. `AuditOperator(shards=N)` adds these."""

    def __init__(self, *, shard: int, shards: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shard, self.shards = shard, shards

    def execute(self, context: Context) -> None:
        from airflow_amr.driver.loop import audit_share

        with self._airflow_errors():
            for reference in read_references(self.job):
                with self._slice(self.amr_conn_id or reference.conn_id) as amr:
                    policy = self._policy(amr, reference, context)
                    audit_share(
                        amr, reference.job, policy, self.shard, self.shards, deadline=deadline_seconds(self.deadline)
                    )


class AuditOperator(_AuditingOperator):
    """Audits `job`, has other workers redo what was wrong, and publishes. Returns the published path.

    docs/airflow.md describes each argument.
    """

    publishes_job = True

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
        from airflow_amr.operators.reporting import describe_outlets

        with self._airflow_errors():
            errors = []
            for reference in read_references(self.job):
                try:
                    self._finish(reference, context)
                except AmrError as error:  # one instance of a mapped job does not hold back the others
                    if self._killed:
                        raise
                    errors.append(error)
            if errors:
                kind = OutageError if any(isinstance(error, OutageError) for error in errors) else AmrError
                blocked = {each.record.plan.owner.task_id for each in self._reports if each.record.state == "blocked"}
                advice = [_how_to_unblock(job_task, self.task_id) for job_task in blocked]
                raise kind("\n".join([*map(str, errors), *advice]))
        describe_outlets(self.outlets, self._reports, context)
        outputs = [report.record.plan.output for report in self._reports]
        return outputs[0] if isinstance(self.job, Mapping) else outputs

    def _finish(self, reference: JobReference, context: Context) -> None:
        conn_id = self.amr_conn_id or reference.conn_id
        with self._slice(conn_id) as amr:
            from airflow_amr.driver.loop import finish

            policy = self._policy(amr, reference, context)
            with self._driving(amr, reference.job, context, notifiers_in(self.on_conviction)):
                published = self._published = finish(
                    amr, reference.job, policy, detach=self._detaches(amr), deadline=deadline_seconds(self.deadline)
                )
            if not published:
                self._defer_until_waves_end(amr, conn_id, reference.job)

    def _stop_detached(self, context: Context) -> None:
        from airflow_amr.driver.loop import stop

        for reference in read_references(self.job):
            with self._slice(self.amr_conn_id or reference.conn_id, warm=False) as amr:
                stop(amr, reference.job)


def _how_to_unblock(job_task: str, audit_task: str) -> str:
    return (
        "The job is blocked. Its output path is unchanged, and the downstream tasks will not run. If you change the "
        f"program, its input or an argument of {job_task}, such as `env`, clear {job_task} with its downstream tasks. "
        f"If you change only an argument of {audit_task}, such as `replay`, or something outside the DAG, clear "
        f"{audit_task}, and the job goes on from where it is."
    )


def _check_job(job: XComArg, replay: Replay | None) -> None:
    for task, _ in job.iter_references():
        if not issubclass(task.operator_class, StreamingMapReduceOperator):
            raise UsageError(f"The task {task.task_id} is not a StreamingMapReduceOperator, so it cannot be audited.")
        if setting(task, "audit") is False:
            raise UsageError(f"The job {task.task_id} has audit=False. Remove that, or its AuditOperator.")
        if None not in (own := setting(task, "replay"), replay) and policy_of(None, None, own) != policy_of(
            None, None, replay
        ):
            raise UsageError(f"The job {task.task_id} and its audit give different values of replay. Keep one.")


class AuditedJob(TaskGroup):
    job: StreamingMapReduceOperator
    audit: AuditOperator | None

    @property
    def output(self) -> XComArg:
        """The published path."""
        return (self.audit or self.job).output


def audited_job(group_id: str, *, audit_args: dict[str, Any] | None = None, **kwargs: Any) -> AuditedJob:
    """The tasks GROUP.job and GROUP.audit. Each takes its own arguments, and both take Airflow's common ones.

    `audit_args` are for the audit alone, such as a trusted `queue`.
    """
    place = {name: kwargs.pop(given) for given, name in _FOR_GROUP.items() if given in kwargs}
    audited = kwargs.get("audit", True)
    own = {name: kwargs.pop(name) for name in [*kwargs] if name in _FOR_AUDIT or (audited and name == "outlets")}
    own |= audit_args or {}
    if own and not audited:
        raise UsageError(f"The job {group_id} has audit=False, so {min(own)} would do nothing. Remove one.")
    group = AuditedJob(group_id=group_id, **place)
    inside: dict[str, Any] = {"dag": group.dag, "task_group": group}
    group.job = StreamingMapReduceOperator(task_id="job", **kwargs | inside)
    common = {name: value for name, value in kwargs.items() if name not in _FOR_JOB}
    group.audit = AuditOperator(task_id="audit", job=group.job, **common | own | inside) if audited else None
    return group
