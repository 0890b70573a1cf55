"""A job and its audit as one task group."""

import inspect
from typing import Any

from airflow.sdk import TaskGroup, XComArg

from airflow_amr.model.errors import UsageError
from airflow_amr.operators.audit import AuditOperator
from airflow_amr.operators.streaming import StreamingMapReduceOperator

_FOR_AUDIT = frozenset(("accountability", "tamper_rate", "shards", "deadline", "on_conviction"))
_FOR_JOB = frozenset((*inspect.signature(StreamingMapReduceOperator.__init__).parameters, "trigger_rule", "inlets"))
_FOR_GROUP = {"dag": "dag", "task_group": "parent_group"}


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
