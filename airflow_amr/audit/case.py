"""What an auditor is handed, and what it hands back."""

from airflow_amr.model.job import Order
from airflow_amr.model.receipt import Receipt
from airflow_amr.model.value import Stage, Value
from airflow_amr.model.verdict import Differences, Policy, Trust, Verdict


class Case(Value):
    order: Order
    receipt: Receipt
    receipt_digest: str
    seed: str
    policy: Policy
    trust: Trust
    folder: str
    """The URL of the job's audit folder, which workers cannot reach. It holds a copy of the bundle, and the trails."""
    seconds: float = 0
    """How long the attempt took, by the master's record."""
    whole: frozenset[Stage] = frozenset()
    """Stages for which a sample is not enough."""
    stateful: frozenset[Stage] = frozenset()
    """Stages in which another task has shown state, so that spans are not to be believed."""


class Finding(Value):
    verdict: Verdict
    differences: Differences | None = None
    seconds: float = 0
