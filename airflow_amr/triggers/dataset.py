"""Waits for something new to be published at a path."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_amr.triggers.base import SliceTrigger

if TYPE_CHECKING:
    from airflow_amr.slice.slice import Slice


class DatasetTrigger(SliceTrigger):
    def __init__(
        self, amr_conn_id: str | None, output: str, seen: str, poll_interval: float, deadline: float | None
    ) -> None:
        """`seen` is the digest of the dataset that the sensor has refused there, if any.

        With no `output`, an outage kept the sensor from looking, and it is woken after one interval.
        """
        super().__init__(amr_conn_id, poll_interval, deadline)
        self.output, self.seen = output, seen
        self._looks = 0

    def _subject(self) -> dict[str, Any]:
        return {"output": self.output, "seen": self.seen}

    def _has_news(self, amr: Slice) -> bool:
        from airflow_amr.ledger import datasets
        from airflow_amr.slice.swap import catch_up

        self._looks += 1
        if not self.output:
            return self._looks > 1
        catch_up(amr)
        with amr.ledger.reading() as db:
            current = datasets.current_at(db, self.output)
        return current is not None and current.digest != self.seen
