"""Quarantine and release of a worker by hand. The command and the pages share these."""

from airflow_amr.ledger import workers
from airflow_amr.model.errors import UsageError
from airflow_amr.slice import Slice


def quarantine(amr: Slice, name: str, who: str, why: str) -> None:
    """Running jobs give it no more tasks either."""
    if not (who.strip() and why.strip()):
        raise UsageError("A quarantine is recorded with who ordered it and why. Give both.")
    with amr.ledger.reading() as db:
        known = {each.name for each in workers.everyone(db)}
    if name not in known and not amr.engine.has_worker(name):
        raise UsageError(f"There is no worker named {name}. `amr workers` lists those that have run a task.")
    with amr.ledger.writing() as db:
        if name in workers.quarantined(db):
            raise UsageError(f"{name} is in quarantine already. `amr workers show {name}` says why.")
        workers.set_standing(db, name, "quarantined", who.strip(), why.strip())


def release(amr: Slice, name: str, who: str, why: str) -> None:
    if not (who.strip() and why.strip()):
        raise UsageError("A release is recorded with who made it and why. Give both.")
    with amr.ledger.writing() as db:
        if workers.standings(db).get(name, "trusted") == "trusted":
            raise UsageError(f"{name} is neither quarantined nor a suspect. `amr workers` lists those that are.")
        workers.set_standing(db, name, "trusted", who.strip(), why.strip())
