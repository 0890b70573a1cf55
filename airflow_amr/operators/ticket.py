"""What a job's task hands to its audit, through XCom."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from airflow_amr.model.errors import UsageError
from airflow_amr.model.value import Value

if TYPE_CHECKING:
    from airflow_amr.slice.slice import Slice

XCOM_KEY = "amr_job"
_VERSION = 1


class Ticket(Value, omit_defaults=False):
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
                "or Kubernetes, need a shared slice: add a connection of type amr with a PostgreSQL ledger_conn_id "
                "and a root on shared storage, give its id as amr_conn_id, and clear the job's task."
            )


def read_tickets(value: Any) -> list[Ticket]:
    """One ticket, or those of all the instances of a mapped job."""
    try:
        tickets = msgspec.convert(list(value) if isinstance(value, Sequence) else [value], list[Ticket])
    except msgspec.ValidationError:
        tickets = []
    if not tickets or any(ticket.version != _VERSION for ticket in tickets):
        raise UsageError(
            "The job's task has left no job to audit: it failed, was marked a success by hand, or has audit=False. "
            "Clear it, so that it runs."
        )
    return tickets
