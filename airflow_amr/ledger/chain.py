"""The hash chain of sealed statements. Changing, moving or removing an entry changes all later hashes."""

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import chain
from airflow_amr.model.value import digest_of


def link(previous_hash: str, envelope: bytes) -> str:
    return digest_of(f"{previous_hash}{digest_of(envelope)}".encode())


def head(db: Connection) -> tuple[int, str]:
    """The chain's length and last hash."""
    last = db.execute(sa.select(chain.c.position, chain.c.hash).order_by(chain.c.position.desc()).limit(1)).first()
    return (last.position, last.hash) if last else (0, "")


def append(db: Connection, envelope: bytes) -> int:
    """The new entry's position, counted from 1."""
    length, last_hash = head(db)
    db.execute(chain.insert(), {"position": length + 1, "hash": link(last_hash, envelope), "envelope": envelope})
    return length + 1
