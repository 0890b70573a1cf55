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
        """`seen` is the digest of the dataset that the sensor has refused there, if any."""
        super().__init__(amr_conn_id, poll_interval, deadline)
        self.output, self.seen = output, seen

    def _subject(self) -> dict[str, Any]:
        return {"output": self.output, "seen": self.seen}

    def _has_news(self, amr: Slice) -> bool:
        from airflow_amr.ledger import datasets

        with amr.ledger.reading() as db:
            current = datasets.current_at(db, self.output)
        return current is not None and current.digest != self.seen
