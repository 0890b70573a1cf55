"""Turns a page's data into HTML or JSON, with the links and filters that the templates use."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

import jinja2
import msgspec
from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup, escape

from airflow_amr.history.job_queries import JobRow
from airflow_amr.model.value import digest_of
from airflow_amr.model.wording import ATTEMPT_STATE_WORDS, STANDING_WORDS, name_from_path, plural
from airflow_amr.ui.drawing import lay_out_bars, lay_out_graph, lay_out_timeline

if TYPE_CHECKING:
    from airflow_amr.ui.job_status import Node

MOUNT = "/amr"
REFUSALS: dict[str, str] = {
    "verdicts": "You need the right to read this DAG's task instances.",
    "messages": "To see why, you need the right to read this DAG's task logs.",
    "records": "To see records and evidence, you need the rights to edit this DAG and to read its task logs.",
}
NOT_AN_ADMINISTRATOR = "That needs the rights to edit the amr connection and all DAGs."
_LONGEST_LABEL = 40
STATIC = {path.name: path.read_bytes() for path in sorted(Path(__file__).with_name("static").iterdir())}


def respond(request: Request, template: str, data: dict[str, Any], status: int = 200) -> Response:
    if wants_json(request):
        return Response(msgspec.json.encode(data), status, media_type="application/json")
    links, query = links_of(request), request.query_params
    segments = request.scope["path"].removeprefix(links.root).split("/")[1:]

    def here(**changes: object) -> str:
        return links.page(*segments, **{name: query.getlist(name) for name in query if name.isidentifier()} | changes)

    return HTMLResponse(_templates().get_template(f"{template}.html").render(data, links=links, here=here), status)


def _segment(text: str) -> str:
    return quote(text, safe="")


class Links:
    """Addresses of our pages and of Airflow's, under whatever path Airflow is served at."""

    def __init__(self, root: str) -> None:
        """`root` is the path that the pages are mounted at."""
        self.root, self.airflow = root, root.removesuffix(MOUNT)

    def page(self, /, *segments: str, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")}, doseq=True)
        return f"{self.root}/{'/'.join(map(_segment, segments))}{'?' * bool(given)}{given}"

    def job(self, slice_name: str, job_id: str, *segments: str, **query: object) -> str:
        return self.page("jobs", job_id, *segments, slice=slice_name, **query)

    def worker(self, slice_name: str, worker: str) -> str:
        return self.page("worker", name=worker, slice=slice_name)

    def shared(self, address: str) -> str:
        """One of our pages inside Airflow's frame. Only the top-level view keeps its place in the address bar."""
        return f"{self.airflow}/plugin/amr{address}"

    def run(self, job: JobRow) -> str:
        return f"{self._run(job)}/plugin/amr-run"

    def task(self, job: JobRow, task_id: str) -> str:
        mapped = f"/mapped/{job.map_index}" if job.map_index >= 0 else ""
        return f"{self._run(job)}/tasks/{_segment(task_id)}{mapped}"

    def _run(self, job: JobRow) -> str:
        return f"{self.airflow}/dags/{_segment(job.dag_id)}/runs/{_segment(job.run_id)}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def tail(text: str, length: int) -> str:
    """Paths differ at their ends."""
    return text if len(text) <= length else "…" + text[1 - length :]


def shorten(text: str, length: int) -> str:
    """The names of two jobs may differ at either end, as in `eu/clicks/dt=2026-03-05`."""
    half = length // 2
    return text if len(text) <= length else f"{text[: length - half - 1]}…{text[-half:]}"


def last_names(path: str, other_paths: Iterable[str] = ()) -> str:
    """The last name in a path, after enough of its folder to tell it from the others."""
    folder, _, name = path.rpartition("/")
    return f"{name_from_path(folder, (other.rpartition('/')[0] for other in other_paths))}/{name}"


def job_name(job: JobRow) -> str:
    return job.name if job.map_index < 0 else f"{job.name} [{job.map_index}]"


def node_labels(nodes: Mapping[str, "Node"]) -> dict[str, str]:
    paths = [node.path for node in nodes.values()]
    return {
        key: shorten(job_name(node.job) if node.job else last_names(node.path, paths), _LONGEST_LABEL)
        for key, node in nodes.items()
    }


def text_of(record: bytes) -> str:
    """Bytes that are not UTF-8 are spelt out, so that two records that differ never look alike."""
    return record.decode(errors="backslashreplace")


def contrast(text: str, other: str) -> tuple[str, str, str]:
    """The text in three parts, of which only the middle one differs from the other text."""
    start = _shared_length(text, other)
    end = len(text) - _shared_length(text[start:][::-1], other[start:][::-1])
    return text[:start], text[start:end], text[end:]


def _shared_length(text: str, other: str) -> int:
    return len(commonprefix([text, other]))  # noqa: RUF071


def with_code(message: str) -> Markup:
    """A message as HTML, with what it has in backticks set as code. All of it is escaped first."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(message))))


def pieces(text: str, wanted: str) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether it is what was searched for."""
    split = re.split(f"({re.escape(wanted)})", text, flags=re.IGNORECASE) if wanted else [text]
    return [(piece, index % 2 == 1) for index, piece in enumerate(split)]


def wants_json(request: Request) -> bool:
    return request.query_params.get("format") == "json" or request.headers.get("accept") == "application/json"


def links_of(request: Request) -> Links:
    return Links(request.scope["root_path"])


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("airflow_amr.ui"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "number": "{:,}".format,
        "duration": duration,
        "plural": plural,
        "with_code": with_code,
        "tail": tail,
        "last_names": last_names,
        "job_name": job_name,
        "utc": lambda seconds: datetime.fromtimestamp(int(seconds), UTC),
    }
    templates.globals |= {
        "static_version": digest_of(b"".join(STATIC.values()))[:12],
        "zip": zip,
        "pieces": pieces,
        "contrast": contrast,
        "refusals": REFUSALS | {"administrator": NOT_AN_ADMINISTRATOR},
        "attempt_state_words": ATTEMPT_STATE_WORDS,
        "standing_words": STANDING_WORDS,
        "node_labels": node_labels,
        "lay_out_timeline": lay_out_timeline,
        "lay_out_graph": lay_out_graph,
        "lay_out_bars": lay_out_bars,
    }
    return templates
