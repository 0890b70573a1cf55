"""The hash chain of sealed statements. Changing, moving or removing an entry changes all later hashes.

Its signed head is kept in the slice's home, where the database's users cannot reach it.
"""

import fcntl
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import Connection

from airflow_amr.ledger.database import Ledger
from airflow_amr.ledger.tables import chain
from airflow_amr.model.errors import MalformedError
from airflow_amr.model.value import Value, digest_of
from airflow_amr.support.signing import PublicKey, SigningKey, seal, unseal

log = logging.getLogger(__name__)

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


class Head(Value):
    """Kept outside the database, so that cutting the end off the chain shows."""

    ledger: str
    length: int
    hash: str


def head_file(ledger: Ledger, home: Path) -> Path:
    return home / "heads" / f"{ledger.id}.json"


def read_head(path: Path, keys: Sequence[PublicKey] | None) -> Head | None:
    return unseal(path.read_bytes(), Head, keys) if path.exists() else None


def record_head(ledger: Ledger, home: Path, key: SigningKey) -> None:
    """A head that the chain no longer reaches is the proof of that, so it is never replaced."""
    path = head_file(ledger, home)
    path.parent.mkdir(exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # an older head must not overwrite a newer one
        try:
            earlier = read_head(path, None)
        except MalformedError:
            earlier = None
        with ledger.reading() as db:
            if earlier and not reaches(db, earlier.length, earlier.hash):
                log.error("The ledger has lost or changed entries that it once had. Run `amr verify --ledger`.")
                return
            latest = Head(ledger.id, *head(db))
        path.with_suffix(".new").write_bytes(seal(latest, {"chain": latest.hash}, key))
        path.with_suffix(".new").replace(path)
