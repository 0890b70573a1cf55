"""Polls a slice from the triggerer's event loop, without ever blocking it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from airflow_amr.hooks import AmrHook
from airflow_amr.model.errors import OutageError

if TYPE_CHECKING:
    from airflow_amr.slice.slice import Slice

_PATIENCE_SECONDS = 300


class SliceTrigger(BaseTrigger):
    """Fires when the task should look again. The task decides what it then finds."""

    def __init__(self, amr_conn_id: str | None, poll_interval: float, deadline: float | None) -> None:
        super().__init__()
        self.amr_conn_id, self.poll_interval, self.deadline = amr_conn_id, poll_interval, deadline

    def serialize(self) -> tuple[str, dict[str, Any]]:
        common = {"amr_conn_id": self.amr_conn_id, "poll_interval": self.poll_interval, "deadline": self.deadline}
        return f"{type(self).__module__}.{type(self).__name__}", common | self._subject()

    def _subject(self) -> dict[str, Any]:
        raise NotImplementedError

    def _has_news(self, amr: Slice) -> bool:
        raise NotImplementedError

    async def _open(self) -> Slice:
        return await sync_to_async(AmrHook(self.amr_conn_id).get_conn)()

    async def run(self) -> AsyncIterator[TriggerEvent]:
        amr, answered = await self._open(), time.time()
        try:
            while not (self.deadline and time.time() >= self.deadline):
                try:
                    if await asyncio.to_thread(self._has_news, amr):
                        break
                    answered = time.time()
                except OutageError as error:
                    self.log.warning("%s", error)
                    if time.time() - answered > _PATIENCE_SECONDS:
                        break
                await asyncio.sleep(min(self.poll_interval, (self.deadline or float("inf")) - time.time()))
        finally:
            await asyncio.to_thread(amr.close)
        # The event carries all that the task needs, since `dag.test()` drops a deferral's own kwargs.
        yield TriggerEvent(self.serialize()[1])
