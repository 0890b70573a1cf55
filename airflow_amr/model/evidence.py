"""What an evidence file says of itself, and the ledger's signed head."""

from typing import Literal

from airflow_amr.model.job import Order
from airflow_amr.model.manifest import Owner
from airflow_amr.model.trial import TrialRun
from airflow_amr.model.value import Blob, Value
from airflow_amr.model.verdict import Differences

Basis = Literal["worker-key", "master"]
BASIS_WORDS: dict[Basis, str] = {
    "worker-key": "the worker's own key, which signed the receipt",
    "master": "the master's word for who handed in the receipt: the worker has no key of its own",
}
Proof = Literal[
    "none",  # the worker is only a suspect
    "trial",
    "malformed",  # a malformed file under the worker's own receipt
    "witness",  # in version 1: one other worker gave the auditor's output
]


class Evidence(Value, rename={"written": "convicted"}):
    """The signed index of an evidence file."""

    order: Order
    """What the wrong attempt had to do."""
    name: str
    owner: Owner
    written: str
    """When. It is stored under the name that it had in version 1."""
    rests_on: Basis
    worker_key: str
    """The enrolled public key that signed the receipt, if one did."""
    differences: Differences | None
    """None if the worker's files could not be read as rows."""
    members: dict[str, Blob]
    """The other members of the file, in order."""
    proof: Proof = "witness"
    trial: tuple[TrialRun, ...] = ()


class Head(Value):
    """Kept outside the database, so that cutting the end off the chain shows."""

    ledger: str
    length: int
    hash: str
