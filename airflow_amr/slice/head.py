"""The signed head of the ledger's chain. It is kept in the slice's home, where the database's users cannot cut it."""

import fcntl
import logging
from collections.abc import Sequence
from pathlib import Path

from airflow_amr.ledger import chain
from airflow_amr.model.errors import MalformedError
from airflow_amr.model.evidence import Head
from airflow_amr.slice.slice import Slice
from airflow_amr.storage.signing import PublicKey, seal, unseal

log = logging.getLogger(__name__)


def head_file(amr: Slice) -> Path:
    return amr.home / "heads" / f"{amr.ledger.id}.json"


def read_head(amr: Slice, keys: Sequence[PublicKey] | None) -> Head | None:
    return unseal(head_file(amr).read_bytes(), Head, keys) if head_file(amr).exists() else None


def record_head(amr: Slice) -> None:
    """A head that the chain no longer reaches is the proof of that, so it is never replaced."""
    path, key = head_file(amr), amr.key
    path.parent.mkdir(exist_ok=True)
    with (path.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # an older head must not overwrite a newer one
        try:
            earlier = read_head(amr, None)
        except MalformedError:
            earlier = None
        with amr.ledger.reading() as db:
            if earlier and not chain.reaches(db, earlier.length, earlier.hash):
                log.error("The ledger has lost or changed entries that it once had. Run `amr verify --ledger`.")
                return
            head = Head(amr.ledger.id, *chain.head(db))
        path.with_suffix(".new").write_bytes(seal(head, {"chain": head.hash}, key))
        path.with_suffix(".new").replace(path)
