"""The pages as one application. Airflow leaves a plugin's routes open, so every one of ours sits behind the login."""

import mimetypes

from airflow.api_fastapi.core_api.security import requires_authenticated
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from airflow_amr.model.errors import AmrError, OutageError
from airflow_amr.provenance.traversal import WithheldError
from airflow_amr.ui import job_pages, record_pages, rendering, worker_pages
from airflow_amr.ui.slices import Slices

# The frame shares Airflow's origin, so a script that a record smuggled in would act as the user.
_POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; form-action 'self'; "
    "frame-ancestors 'self'; base-uri 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_UNREACHABLE = "The ledger or the storage cannot be reached. Try again later."


def create_app() -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(requires_authenticated())])
    app.state.slices = Slices()
    for page in (job_pages, record_pages, worker_pages):
        app.include_router(page.router)
    app.get("/static/{name}")(_static)
    for error in (AnyHTTPException, RequestValidationError, AmrError):
        app.add_exception_handler(error, _refuse)
    app.add_middleware(_SecurityHeaders)
    return app


def _static(name: str) -> Response:
    if name not in rendering.STATIC:
        raise HTTPException(404)
    headers = {"cache-control": "private, max-age=31536000, immutable"}  # its address changes when it does
    return Response(rendering.STATIC[name], headers=headers, media_type=mimetypes.guess_type(name)[0])


def _refuse(request: Request, error: Exception) -> Response:
    viewer = getattr(request.state, "viewer", None)
    if isinstance(error, AnyHTTPException):
        status, detail = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, detail = 422, " ".join(f"{each['loc'][-1]}: {each['msg']}." for each in error.errors())
    elif isinstance(error, OutageError):  # its message names the slice's servers
        administrator = viewer and viewer.rights.administers(request.query_params.get("slice", ""))
        status, detail = 503, str(error) if administrator else _UNREACHABLE
    else:
        status, detail = 403 if isinstance(error, WithheldError) else 409, str(error)
    data = {"status": status, "detail": detail, "down": viewer.down() if viewer else []}
    return rendering.respond(request, "refusal", data, status)


class _SecurityHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await self._app(scope, receive, send_with_headers)
