"""What an evidence file says of itself, and the ledger's signed head."""

from typing import Literal

from airflow_amr.model.job import Order
from airflow_amr.model.manifest import Owner
from airflow_amr.model.value import Blob, Value
from airflow_amr.model.verdict import Differences

Basis = Literal["worker-key", "master"]
BASIS_WORDS: dict[Basis, str] = {
    "worker-key": "the worker's own key, which signed the receipt",
    "master": "the master's word for who handed in the receipt: the worker has no key of its own",
}


class Evidence(Value):
    """The signed index of an evidence file."""

    order: Order
    """What the convicted attempt had to do."""
    name: str
    owner: Owner
    convicted: str
    """When."""
    rests_on: Basis
    worker_key: str
    """The enrolled public key that signed the receipt, if one did."""
    differences: Differences | None
    """None if the worker's files could not be read as rows."""
    members: dict[str, Blob]
    """The other members of the file, in order."""


class Head(Value):
    """Kept outside the database, so that cutting the end off the chain shows."""

    ledger: str
    length: int
    hash: str
