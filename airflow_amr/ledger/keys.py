"""Public keys. Old ones stay, so that what they signed can still be checked."""

import time

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import keys
from airflow_amr.storage.signing import PublicKey

AUDITORS = ""
"""The holder of the slice's own keys. No worker has this name."""


def enrol(db: Connection, holder: str, key: PublicKey) -> None:
    if key.id not in {known.id for known in held_by(db, holder)}:
        db.execute(keys.insert(), {"id": key.id, "holder": holder, "pem": key.pem, "enrolled": time.time()})


def held_by(db: Connection, holder: str) -> list[PublicKey]:
    pems = db.execute(sa.select(keys.c.pem).where(keys.c.holder == holder).order_by(keys.c.enrolled)).scalars()
    return [PublicKey(pem) for pem in pems]
