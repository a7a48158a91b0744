"""Who may use the server."""

import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from specdec.serve.errors import Failure


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, repr=False)
class Guard:
    """Middleware that turns away web pages, and whoever lacks the key if there is one."""

    app: ASGIApp
    api_key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (self.app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Failure | None:
        # It serves no page, so any page is of another origin. "none" is the address bar.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return Failure(403, "a web page cannot use this server")
        if self.api_key is None:
            # A page whose own name has come to resolve to loopback still sends that name.
            host = re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")
            if not is_loopback(host):
                return Failure(403, "without an API key, the Host must be localhost or its address")
        elif path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(key.encode("latin-1"), self.api_key.encode())
            if not (right and scheme.lower() == "bearer"):
                return Failure(401, "the API key is missing or wrong", code="invalid_api_key")
        return None
