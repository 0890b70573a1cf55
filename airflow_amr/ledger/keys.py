"""Public keys. Old ones stay, so that what they signed can still be checked."""

import time

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import keys
from airflow_amr.model.errors import UsageError
from airflow_amr.support.signing import PublicKey

AUDITORS = ""
"""The holder of the slice's own keys. No worker has this name."""


def enrol(db: Connection, holder: str, key: PublicKey) -> None:
    if not is_enrolled(db, holder, key):
        make_current(db, holder, key)


def is_enrolled(db: Connection, holder: str, key: PublicKey) -> bool:
    """A ledger refuses any auditors' key but its current one, so that two slices cannot share it."""
    known = [each.id for each in held_by(db, holder)]
    if holder == AUDITORS and known and key.id != known[-1]:
        raise UsageError(
            "This signing key has been replaced by `amr key rotate`. Use the key that replaced it."
            if key.id in known
            else "This ledger is already used with another signing key. If these machines are meant to share it, give "
            "them all the same key (AMR_SIGNING_KEY, or the connection's private_key). If not, give each a database of "
            "its own. If the old key is lost or is to be replaced, run `amr key rotate`."
        )
    return key.id in known


def make_current(db: Connection, holder: str, key: PublicKey) -> None:
    latest = db.execute(sa.select(sa.func.max(keys.c.enrolled)).where(keys.c.holder == holder)).scalar() or 0
    db.execute(keys.delete().where(keys.c.holder == holder, keys.c.id == key.id))
    enrolled = max(time.time(), latest + 0.001)  # the order must hold even if this machine's clock is behind
    db.execute(keys.insert(), {"id": key.id, "holder": holder, "pem": key.pem, "enrolled": enrolled})


def replace(db: Connection, worker: str, key: PublicKey) -> None:
    """From now on only this key speaks for the worker. Evidence carries its own copy of an older one."""
    others = sa.select(keys.c.holder).where(keys.c.id == key.id, keys.c.holder != worker)
    if (holder := db.execute(others).scalar()) is not None:
        raise UsageError(f"That key is already {holder or 'the auditor'}'s. Make one for each node with `amr key new`.")
    db.execute(keys.delete().where(keys.c.holder == worker))
    make_current(db, worker, key)


def held_by(db: Connection, holder: str) -> list[PublicKey]:
    """Oldest first."""
    pems = db.execute(sa.select(keys.c.pem).where(keys.c.holder == holder).order_by(keys.c.enrolled)).scalars()
    return [PublicKey(pem) for pem in pems]
