"""What one user may see and do, in terms of rights that every auth manager already has.

Routes reach all data through a `Viewer`, so that none can forget a check.
"""

import hmac
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from airflow import models
from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.base_auth_manager import ResourceMethod
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import ConnectionDetails, DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.configuration import conf
from fastapi import Depends, HTTPException, Request, Response
from sqlalchemy import Connection

from airflow_amr.history import job_queries
from airflow_amr.history.job_queries import JobRow
from airflow_amr.slice import Slice
from airflow_amr.ui import rendering
from airflow_amr.ui.rendering import REFUSALS
from airflow_amr.ui.slices import Slices

T = TypeVar("T")
Right = Literal["verdicts", "messages", "records"]

_NEEDS: dict[Right, tuple[tuple[ResourceMethod, DagAccessEntity | None], ...]] = {
    "verdicts": (("GET", DagAccessEntity.TASK_INSTANCE),),
    "messages": (("GET", DagAccessEntity.TASK_INSTANCE), ("GET", DagAccessEntity.TASK_LOGS)),
    "records": (("GET", DagAccessEntity.TASK_INSTANCE), ("GET", DagAccessEntity.TASK_LOGS), ("PUT", None)),
}


class Rights:
    """Lives for one request, and is asked only on that request's thread."""

    def __init__(self, user: BaseUser) -> None:
        self.user, self._manager = user, get_auth_manager()
        self._teams = conf.getboolean("core", "multi_team", fallback=False)
        self.has, self.administers = cache(self._has), cache(self._administers)

    def _has(self, right: Right, dag_id: str, slice_name: str) -> bool:
        # With no id, auth managers answer for "any DAG". A job of `amr run` has none, and a deleted DAG has no team.
        if dag_id in ("", "~") or (self._teams and models.DagModel.get_current(dag_id) is None):
            return self.administers(slice_name)
        details = DagDetails(id=dag_id, team_name=models.DagModel.get_team_name(dag_id) if self._teams else None)
        return all(
            self._manager.is_authorized_dag(method=method, access_entity=entity, details=details, user=self.user)
            for method, entity in _NEEDS[right]
        )

    def _administers(self, slice_name: str) -> bool:
        """Whether the user may edit the slice's connection and all DAGs, and so could reach all its data anyway."""
        team = models.Connection.get_team_name(slice_name) if self._teams and slice_name else None
        connection = ConnectionDetails(conn_id=slice_name or None, team_name=team)
        return self._manager.is_authorized_connection(
            method="PUT", details=connection, user=self.user
        ) and self._manager.is_authorized_dag(method="PUT", details=DagDetails(team_name=team), user=self.user)


def form_token(user: BaseUser) -> str:
    secret = conf.get_mandatory_value("api", "secret_key")
    return hmac.new(secret.encode(), f"amr form {user.get_id()}".encode(), "sha256").hexdigest()


def check_form(request: Request, user: BaseUser, token: str) -> None:
    """Airflow takes its cookie from any page on the same site, so a write must show that it came from one of ours."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and credentials.strip():
        return  # Airflow then ignores the cookie, and a browser never adds this header by itself
    foreign = request.headers.get("sec-fetch-site", "same-origin") != "same-origin"
    if foreign or not hmac.compare_digest(token.encode(), form_token(user).encode()):
        raise HTTPException(403, "The form did not come from this page. Load the page again, and send it from there.")


class OpenJob(NamedTuple):
    slice_name: str
    amr: Slice
    row: JobRow


class Viewer:
    """One request by a user who has logged in."""

    def __init__(self, request: Request, user: GetUserDep) -> None:
        self.request, self.rights = request, Rights(user)
        self._slices: Slices = request.app.state.slices
        self._down: dict[str, str] = {}

    def ask(self, question: Callable[[str, Slice, Connection], T], names: list[str] | None = None) -> dict[str, T]:
        """Each slice's answer. The page reports those that gave none."""
        known = self._slices.names()
        answers = self._slices.ask(question, known if names is None else names)
        self._down |= answers.down
        return answers.given

    def visible_dags(self, names: list[str] | None = None) -> dict[str, list[str]]:
        """For each slice that the user has any business with, the DAGs whose verdicts they may see."""
        visible = {
            name: [dag_id for dag_id in sorted(dag_ids) if self.rights.has("verdicts", dag_id, name)]
            for name, dag_ids in self.ask(lambda _name, _amr, db: job_queries.dag_ids(db), names).items()
        }
        return {name: dag_ids for name, dag_ids in visible.items() if dag_ids or self.rights.administers(name)}

    def ask_one(self, slice_name: str, question: Callable[[Slice, Connection], T]) -> T | None:
        """None if there is no such slice."""
        answers = self.ask(lambda _name, amr, db: question(amr, db), [slice_name])
        if slice_name in self._down:
            raise HTTPException(503, "The ledger cannot be reached. Try again later.")
        return answers.get(slice_name)

    def job(self, slice_name: str, job_id: str, right: Right) -> OpenJob:
        """The job's own DAG decides, whatever the address says. A job that the user may not see does not exist."""
        amr, found = self.ask_one(slice_name, lambda amr, db: (amr, job_queries.by_id(db, [job_id]))) or (None, {})
        if not (amr and found and self.rights.has("verdicts", found[job_id].dag_id, slice_name)):
            raise HTTPException(404, "There is no such job, or you may not see its DAG.")
        self.require(right, found[job_id].dag_id, slice_name)
        return OpenJob(slice_name, amr, found[job_id])

    def may(self, right: Right, job: OpenJob) -> bool:
        return self.rights.has(right, job.row.dag_id, job.slice_name)

    def require(self, right: Right, dag_id: str, slice_name: str) -> None:
        if not self.rights.has(right, dag_id, slice_name):
            raise HTTPException(403, REFUSALS[right])

    def show(self, template: str, **data: Any) -> Response:
        return rendering.respond(self.request, template, data | {"down": self.down()})

    def down(self) -> list[dict[str, str | None]]:
        """Only a slice's administrators learn its name and what is wrong, which names its servers."""
        return [
            {"slice": name, "reason": reason} if self.rights.administers(name) else {"slice": None, "reason": None}
            for name, reason in self._down.items()
        ]


def _viewer(request: Request, user: GetUserDep) -> Viewer:
    if "\0" in "".join((*request.path_params.values(), *request.query_params.values())):
        raise HTTPException(422, "The address holds a NUL character.")  # which PostgreSQL would take for a fault
    viewer = request.state.viewer = Viewer(request, user)
    return viewer


ViewerDep = Annotated[Viewer, Depends(_viewer)]
