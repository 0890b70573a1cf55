"""A request that one worker misbehave, so that ops can watch their alarms fire."""

from airflow_amr.model.value import Value


class Drill(Value):
    workers: tuple[str, ...]
    misbehaviour: str = "alter"
    rate: float = 0.01
