"""One request by a user who has logged in. All data is reached through it, so that no route can forget a check."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from airflow.api_fastapi.core_api.security import GetUserDep
from fastapi import Depends, HTTPException, Request, Response
from sqlalchemy import Connection

from airflow_amr.slice.queries import jobs
from airflow_amr.slice.queries.jobs import JobRow
from airflow_amr.slice.slice import Slice
from airflow_amr.ui import rendering
from airflow_amr.ui.rights import REFUSALS, Right, Rights
from airflow_amr.ui.slices import Slices

T = TypeVar("T")


class OpenJob(NamedTuple):
    slice_name: str
    amr: Slice
    row: JobRow


class Visit:
    def __init__(self, request: Request, user: GetUserDep) -> None:
        self.request, self.rights = request, Rights(user)
        self._slices: Slices = request.app.state.slices
        self._down: dict[str, str] = {}

    def ask(self, question: Callable[[str, Slice, Connection], T], names: list[str] | None = None) -> dict[str, T]:
        """Each slice's answer. The page tells of those that gave none."""
        known = self._slices.names()
        answers = self._slices.ask(question, known if names is None else names)
        self._down |= answers.down
        return answers.given

    def visible_dags(self, names: list[str] | None = None) -> dict[str, list[str]]:
        """For each slice that the user has any business with, the DAGs whose verdicts they may see."""
        visible = {
            name: [dag_id for dag_id in sorted(dag_ids) if self.rights.has("verdicts", dag_id, name)]
            for name, dag_ids in self.ask(lambda _name, _amr, db: jobs.dag_ids(db), names).items()
        }
        return {name: dag_ids for name, dag_ids in visible.items() if dag_ids or self.rights.keeps(name)}

    def ask_one(self, slice_name: str, question: Callable[[Slice, Connection], T]) -> T | None:
        """None if there is no such slice."""
        answers = self.ask(lambda _name, amr, db: question(amr, db), [slice_name])
        if slice_name in self._down:
            raise HTTPException(503, "The slice's ledger cannot be reached. Try again when it is mended.")
        return answers.get(slice_name)

    def job(self, slice_name: str, job_id: str, right: Right) -> OpenJob:
        """The job's own DAG decides, whatever the address says. A job that the user may not see does not exist."""
        amr, found = self.ask_one(slice_name, lambda amr, db: (amr, jobs.by_id(db, [job_id]))) or (None, {})
        if not (amr and found and self.rights.has("verdicts", found[job_id].dag_id, slice_name)):
            raise HTTPException(404, "There is no such job, or you lack the right to its DAG.")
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
        """Only a slice's keepers learn its name and what is wrong, which names its servers."""
        return [
            {"slice": name, "reason": reason} if self.rights.keeps(name) else {"slice": None, "reason": None}
            for name, reason in self._down.items()
        ]


def _begin(request: Request, user: GetUserDep) -> Visit:
    if "\0" in "".join((*request.path_params.values(), *request.query_params.values())):
        raise HTTPException(422, "The address holds a NUL character.")  # which PostgreSQL would take for a fault
    visit = request.state.visit = Visit(request, user)
    return visit


VisitDep = Annotated[Visit, Depends(_begin)]
