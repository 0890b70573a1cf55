"""Registers the pages with Airflow. Every Airflow process imports this, so the pages load on their first request."""

from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import quote

from airflow.plugins_manager import AirflowPlugin

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

_TITLE = "MapReduce"
_TAB = "amr/run?dag_id={DAG_ID}&run_id={RUN_ID}"


class LazyApp:
    @cached_property
    def app(self) -> "ASGIApp":
        from airflow_amr.ui.app import create_app

        return create_app()

    async def __call__(self, scope: "Scope", receive: "Receive", send: "Send") -> None:
        await self.app(scope, receive, send)


def _icon(colour: str) -> str:
    shape = '<path d="M12 2.5 4 5.5v6c0 5 3.4 8.3 8 10 4.6-1.7 8-5 8-10v-6zM8.5 12l2.5 2.5 4.5-5"/>'
    style = f'fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round" stroke-linejoin="round"'
    return "data:image/svg+xml," + quote(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" {style}>{shape}</svg>'
    )


class AmrPlugin(AirflowPlugin):
    name = "amr"
    fastapi_apps = [{"name": "amr", "app": LazyApp(), "url_prefix": "/amr"}]
    external_views = [
        {"name": _TITLE, "url_route": route, "destination": destination, "href": href}
        | {"icon": _icon("#7391bd"), "icon_dark_mode": _icon("#c2d5ec"), "nav_top_level": True}
        for route, destination, href in (
            ("amr", "nav", "amr/"),
            ("amr-run", "dag_run", _TAB),
            ("amr-task", "task_instance", _TAB + "&task_id={TASK_ID}&map_index={MAP_INDEX}"),
        )
    ]
