"""Waits for a path to be published, by any DAG or command, after an audit of at least a given strength."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseSensorOperator, PokeReturnValue
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout

from airflow_amr.hooks import AmrHook
from airflow_amr.model.errors import OutageError, UsageError
from airflow_amr.operators.arguments import DEFAULT, check_unrendered_policy, policy_of
from airflow_amr.operators.base import defers_by_default
from airflow_amr.planning.credentials import refuse_in_url

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_amr.history.readiness import Readiness


class AuditedDatasetSensor(BaseSensorOperator):
    """Returns the published path. docs/airflow.md describes each argument."""

    template_fields: Sequence[str] = ("path", "accountability", "tamper_rate", "amr_conn_id")

    def __init__(
        self,
        *,
        path: str | Path,
        accountability: float | str = DEFAULT.accountability,
        tamper_rate: float | str | None = DEFAULT.tamper_rate,
        amr_conn_id: str | None = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path = str(path) if isinstance(path, Path) else path
        self.accountability, self.tamper_rate, self.amr_conn_id = accountability, tamper_rate, amr_conn_id
        self.deferrable = defers_by_default() if deferrable is None else deferrable
        check_unrendered_policy(accountability, tamper_rate)

    def _look(self) -> Readiness:
        from airflow_amr.history.readiness import Readiness, readiness

        try:
            asked = policy_of(self.accountability, self.tamper_rate)
            with AmrHook(self.amr_conn_id).get_conn() as amr:
                found = readiness(amr, refuse_in_url(str(self.path)), asked.accountability, asked.tamper_rate)
        except UsageError as error:
            raise AirflowFailException(str(error)) from None
        except OutageError as error:
            self.log.warning("%s", error)
            return Readiness("", "", "its ledger or storage cannot be reached")
        if found.why_not:
            self.log.info("Waiting for %s: %s.", found.output, found.why_not)
        else:
            self.log.info("%s is published and has passed its audit. Its digest is %s.", found.output, found.digest)
        return found

    def poke(self, context: Context) -> PokeReturnValue:
        found = self._look()
        return PokeReturnValue(not found.why_not, found.output)

    def execute(self, context: Context) -> Any:
        if not self.deferrable:
            return super().execute(context)
        return self._return_or_defer(self._look(), time.time() + self.timeout)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> str:
        found = self._look()
        if found.why_not and time.time() >= event["deadline"]:
            path = found.output or self.path
            raise AirflowSensorTimeout(f"Waited {self.timeout:g} s for {path}, but {found.why_not}.")
        return self._return_or_defer(found, event["deadline"])

    def _return_or_defer(self, found: Readiness, deadline: float) -> str:
        from airflow_amr.triggers import DatasetTrigger

        if found.why_not:
            trigger = DatasetTrigger(self.amr_conn_id, found.output, found.digest, self.poke_interval, deadline)
            self.defer(trigger=trigger, method_name="execute_complete", timeout=max(deadline - time.time(), 1))
        return found.output
