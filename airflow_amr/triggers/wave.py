"""Waits while Hadoop runs a job's wave."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async

from airflow_amr.hooks import AmrHook
from airflow_amr.triggers.base import SliceTrigger

if TYPE_CHECKING:
    from airflow_amr.slice.slice import Slice


class WaveTrigger(SliceTrigger):
    def __init__(
        self, amr_conn_id: str | None, job_id: str, holder: str, poll_interval: float, deadline: float | None
    ) -> None:
        super().__init__(amr_conn_id, poll_interval, deadline)
        self.job_id, self.holder = job_id, holder

    def _subject(self) -> dict[str, Any]:
        return {"job_id": self.job_id, "holder": self.holder}

    def _has_news(self, amr: Slice) -> bool:
        from airflow_amr.slice.loop import waves_done

        return waves_done(amr, self.job_id)

    async def on_kill(self) -> None:
        await asyncio.shield(sync_to_async(self._stop)())

    def _stop(self) -> None:
        from airflow_amr.slice.loop import stop

        with AmrHook(self.amr_conn_id).get_conn() as amr:
            stop(amr, self.job_id, self.holder)
