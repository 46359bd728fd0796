"""Who may call the HTTP API: the holders of a key, or without keys, anyone but a foreign web page."""

import ipaddress
import socket
from urllib.parse import urlsplit

import fastapi
from starlette.datastructures import Headers

from draftwire.errors import DraftwireError, UnauthenticatedError
from draftwire.rpc.address import Address
from draftwire.rpc.identity import client_name
from draftwire.rpc.security import WRONG_KEY, presented_key
from orchestrator.options import FrontOptions

# No public name ends in these, so no web page can point one at this machine. The list is Ollama's.
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")
_DESKTOP_APP_SCHEMES = ("app", "file", "tauri", "vscode-file", "vscode-webview")


class ForbiddenError(DraftwireError):
    http_status = 403
    code = "forbidden"


async def authorize(request: fastapi.Request) -> None:
    """The dependency of every route that is behind the key."""
    if request.state.client is None:
        raise UnauthenticatedError(WRONG_KEY)


class Access:
    def __init__(self, front: FrontOptions, listening: Address) -> None:
        self._keys = front.api_keys()
        self._origins = front.origins()
        self._hosts = front.hosts()
        self._checks_host = (listening.is_loopback or bool(self._hosts)) and "*" not in self._hosts

    def client(self, headers: Headers, certificate: bytes | None, host: str) -> str | None:
        """The sender's name, or None if it needs a key and has none."""
        key = presented_key(headers.get("authorization", ""), self._keys)
        key = key or presented_key(f"Bearer {headers.get('x-api-key', '')}", self._keys)
        if self._keys and not key:
            return None
        return client_name(key, certificate, host)

    def refuse_foreign_pages(self, headers: Headers) -> None:
        """A browser lets any page post plain text here, or read replies once the page's own name points here."""
        if self._keys:
            return
        if self._checks_host and not self._is_own_host(headers.get("host", "")):
            raise ForbiddenError("this server has no API key, and the request's Host is not among --allowed-hosts")
        if "origin" in headers and not self._is_welcome_origin(headers):
            raise ForbiddenError("this server has no API key, and the request's Origin is not among --allowed-origins")

    def _is_own_host(self, header: str) -> bool:
        if not header:  # no browser leaves it out
            return True
        name = _host_of(f"//{header}")
        try:
            return name in self._hosts or not ipaddress.ip_address(name).is_global
        except ValueError:
            return name in ("localhost", socket.gethostname().lower(), *self._hosts) or name.endswith(_LOCAL_DOMAINS)

    def _is_welcome_origin(self, headers: Headers) -> bool:
        origin = headers["origin"]
        if origin in self._origins or "*" in self._origins:
            return True
        scheme, _, authority = origin.partition("://")
        # Behind a proxy that rewrites Host, only the browser knows that the page is the server's own.
        if authority == headers.get("host") or headers.get("sec-fetch-site") == "same-origin":
            return bool(authority)
        name = _host_of(origin)
        return scheme in _DESKTOP_APP_SCHEMES or Address(name, 0).is_loopback or name.endswith(".localhost")


def _host_of(url: str) -> str:
    """In lower case, with no port and no final dot. Empty if it has none."""
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""
