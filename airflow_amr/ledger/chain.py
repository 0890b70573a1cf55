"""The hash chain of sealed statements. Changing, moving or removing an entry changes all later hashes."""

from collections.abc import Iterator

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.tables import chain
from airflow_amr.model.errors import MalformedError
from airflow_amr.model.value import digest_of

_PAGE_ENTRIES = 500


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


def reaches(db: Connection, length: int, last_hash: str) -> bool:
    """Whether the chain once had this head."""
    return not length or db.execute(sa.select(chain.c.hash).where(chain.c.position == length)).scalar() == last_hash


def checked_entries(db: Connection) -> Iterator[tuple[int, bytes]]:
    """Each entry's position and envelope. Raises MalformedError at the first that does not follow from the last."""
    length, last_hash = 0, ""
    page = sa.select(chain).order_by(chain.c.position).limit(_PAGE_ENTRIES)  # a long read would hold up writers
    while rows := db.execute(page.where(chain.c.position > length)).all():
        for row in rows:
            length, last_hash = length + 1, link(last_hash, row.envelope)
            if (row.position, row.hash) != (length, last_hash):
                raise MalformedError(f"entry {length:,} of its chain has been changed or removed")
            yield length, row.envelope
