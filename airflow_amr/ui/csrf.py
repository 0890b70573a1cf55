"""Airflow takes its cookie from any page on the same site, so a write must show that it came from one of ours."""

import hmac

from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.configuration import conf
from fastapi import HTTPException, Request


def token_for(user: BaseUser) -> str:
    secret = conf.get_mandatory_value("api", "secret_key")
    return hmac.new(secret.encode(), f"amr form {user.get_id()}".encode(), "sha256").hexdigest()


def check(request: Request, user: BaseUser, token: str) -> None:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and credentials.strip():
        return  # Airflow then ignores the cookie, and a browser never adds this header by itself
    foreign = request.headers.get("sec-fetch-site", "same-origin") != "same-origin"
    if foreign or not hmac.compare_digest(token.encode(), token_for(user).encode()):
        raise HTTPException(403, "The form did not come from this page. Load the page again, and send it from there.")
