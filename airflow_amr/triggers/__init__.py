"""What the triggerer runs while a task is deferred. It polls a slice without ever blocking the event loop."""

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
    from airflow_amr.driver.loop import WaveWatcher
    from airflow_amr.slice import Slice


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


class WaveTrigger(SliceTrigger):
    """Waits while the engine runs a job's wave."""

    def __init__(
        self, amr_conn_id: str | None, job_id: str, holder: str, poll_interval: float, deadline: float | None
    ) -> None:
        super().__init__(amr_conn_id, poll_interval, deadline)
        self.job_id, self.holder = job_id, holder
        self._watcher: WaveWatcher | None = None

    def _subject(self) -> dict[str, Any]:
        return {"job_id": self.job_id, "holder": self.holder}

    def _has_news(self, amr: Slice) -> bool:
        from airflow_amr.driver.loop import WaveWatcher

        self._watcher = self._watcher or WaveWatcher(amr, self.job_id)
        return self._watcher.has_news()

    async def on_kill(self) -> None:
        await asyncio.shield(sync_to_async(self._stop)())

    def _stop(self) -> None:
        from airflow_amr.driver.loop import stop

        with AmrHook(self.amr_conn_id).get_conn() as amr:
            stop(amr, self.job_id, self.holder)


class DatasetTrigger(SliceTrigger):
    """Waits for something new to be published at a path."""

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
        from airflow_amr.driver.recovery import catch_up
        from airflow_amr.ledger import datasets

        self._looks += 1
        if not self.output:
            return self._looks > 1
        catch_up(amr)
        with amr.ledger.reading() as db:
            current = datasets.current_at(db, self.output)
        return current is not None and current.digest != self.seen
