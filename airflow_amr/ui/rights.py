"""What one user may see and do, in terms of rights that every auth manager already has."""

from functools import cache
from typing import Literal

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.base_auth_manager import ResourceMethod
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import ConnectionDetails, DagAccessEntity, DagDetails
from airflow.configuration import conf
from airflow.models import Connection, DagModel

Right = Literal["verdicts", "messages", "records"]

_NEEDS: dict[Right, tuple[tuple[ResourceMethod, DagAccessEntity | None], ...]] = {
    "verdicts": (("GET", DagAccessEntity.TASK_INSTANCE),),
    "messages": (("GET", DagAccessEntity.TASK_INSTANCE), ("GET", DagAccessEntity.TASK_LOGS)),
    "records": (("GET", DagAccessEntity.TASK_INSTANCE), ("GET", DagAccessEntity.TASK_LOGS), ("PUT", None)),
}
REFUSALS: dict[Right, str] = {
    "verdicts": "You need the right to read this DAG's task instances.",
    "messages": "Messages need the right to read this DAG's task logs.",
    "records": "Records and evidence need the rights to edit this DAG and to read its task logs.",
}
NOT_A_KEEPER = "This needs the rights to edit the slice's connection and all DAGs."


class Rights:
    """Lives for one request, and is asked only on that request's thread."""

    def __init__(self, user: BaseUser) -> None:
        self.user, self._manager = user, get_auth_manager()
        self._teams = conf.getboolean("core", "multi_team", fallback=False)
        self.has, self.keeps = cache(self._has), cache(self._keeps)

    def _has(self, right: Right, dag_id: str, slice_name: str) -> bool:
        # With no id, auth managers answer for "any DAG". A job of `amr run` has none, and a deleted DAG has no team.
        if dag_id in ("", "~") or (self._teams and DagModel.get_current(dag_id) is None):
            return self.keeps(slice_name)
        details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id) if self._teams else None)
        return all(
            self._manager.is_authorized_dag(method=method, access_entity=entity, details=details, user=self.user)
            for method, entity in _NEEDS[right]
        )

    def _keeps(self, slice_name: str) -> bool:
        """Whether the user is one of the slice's keepers, who could point any DAG at its ledger and folders anyway."""
        team = Connection.get_team_name(slice_name) if self._teams and slice_name else None
        connection = ConnectionDetails(conn_id=slice_name or None, team_name=team)
        return self._manager.is_authorized_connection(
            method="PUT", details=connection, user=self.user
        ) and self._manager.is_authorized_dag(method="PUT", details=DagDetails(team_name=team), user=self.user)
