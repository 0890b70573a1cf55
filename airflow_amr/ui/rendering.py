"""Turns a page's data into HTML or JSON."""

from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from fastapi import Request, Response
from fastapi.responses import HTMLResponse

from airflow_amr.model.value import digest_of
from airflow_amr.model.wording import plural
from airflow_amr.ui import wording
from airflow_amr.ui.drawing import bars, graph, timeline
from airflow_amr.ui.links import Links
from airflow_amr.ui.rights import NOT_A_KEEPER, REFUSALS

STATIC = {path.name: path.read_bytes() for path in sorted(Path(__file__).with_name("static").iterdir())}


def wants_json(request: Request) -> bool:
    return request.query_params.get("format") == "json" or request.headers.get("accept") == "application/json"


def links_of(request: Request) -> Links:
    return Links(request.scope["root_path"])


def respond(request: Request, template: str, data: dict[str, Any], status: int = 200) -> Response:
    if wants_json(request):
        return Response(msgspec.json.encode(data), status, media_type="application/json")
    links, query = links_of(request), request.query_params
    segments = request.scope["path"].removeprefix(links.root).split("/")[1:]

    def here(**changes: object) -> str:
        return links.page(*segments, **{name: query.getlist(name) for name in query if name.isidentifier()} | changes)

    return HTMLResponse(_templates().get_template(f"{template}.html").render(data, links=links, here=here), status)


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
        "duration": wording.duration,
        "plural": plural,
        "tail": wording.tail,
        "last_names": wording.last_names,
        "utc": lambda seconds: datetime.fromtimestamp(int(seconds), UTC),
    }
    templates.globals |= {
        "static_version": digest_of(b"".join(STATIC.values()))[:12],
        "zip": zip,
        "pieces": wording.pieces,
        "contrast": wording.contrast,
        "refusals": REFUSALS | {"keeper": NOT_A_KEEPER},
        "lay_out_timeline": timeline.lay_out,
        "lay_out_graph": graph.lay_out,
        "lay_out_bars": bars.lay_out,
    }
    return templates
