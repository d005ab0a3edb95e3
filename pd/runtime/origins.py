"""Refuses the requests that another site's web page can make a browser send.

A page can post to any address, and the browser then names the page's site in `Origin`. A site can also point its own
name at this machine (DNS rebinding). Its pages then count as the server's own, and only `Host` gives them away.
"""

import functools

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from pd.config.settings import ProcessSettings
from wire.transports.sockets import is_loopback


class CrossSiteRequest(web.HTTPForbidden):
    """A 403 whose text says what was wrong, and which setting would allow it."""


def reject_cross_site(settings: ProcessSettings, allowed_origins: tuple[str, ...] | None) -> Middleware:
    """Returns middleware that checks `Host` and `Origin`.

    `allowed_origins` is None for a server that has no such setting, whose errors then do not suggest it.
    """
    allowed_hosts = {host.lower() for host in settings.allowed_hosts}
    allowed_names = {_without_port(host) for host in allowed_hosts} | {settings.host.lower()}

    def is_host_allowed(request: web.Request) -> bool:
        host = request.headers.get("Host")
        if host is None or "*" in allowed_hosts or request.transport is None:
            return True
        own_address = request.transport.get_extra_info("sockname")[0]
        is_private = not settings.api_key and settings.host not in ("0.0.0.0", "::") and _is_local(own_address)
        if not is_private and not allowed_hosts:
            return True
        name = _without_port(host.lower())
        return _is_local(name) or name == own_address or name in allowed_names

    def is_origin_allowed(request: web.Request, origin: str) -> bool:
        if allowed_origins and ("*" in allowed_origins or origin in allowed_origins):
            return True
        scheme, _, host = origin.lower().partition("://")
        if scheme != "https" and (scheme != "http" or request.secure):
            return False
        # A proxy may have replaced Host. The browser then still says that the page is ours, which no page can forge.
        is_same_origin = request.headers.get("Sec-Fetch-Site") == "same-origin"
        return is_same_origin or host == request.headers.get("Host", "").lower() or host in allowed_hosts

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not is_host_allowed(request):
            raise CrossSiteRequest(
                text=f"this server does not answer to the Host {request.headers['Host']!a:.200}; "
                "if that is its own name or that of a proxy in front of it, add it to --allowed-hosts"
            )
        origin = request.headers.get("Origin")
        if origin is not None and not is_origin_allowed(request, origin):
            advice = "if that is a proxy in front of this server, add its host to --allowed-hosts"
            if allowed_origins is not None:
                advice = f"add it to --allowed-origins, or, {advice}"
            raise CrossSiteRequest(text=f"pages from the Origin {origin!a:.200} may not call this server; {advice}")
        return await handler(request)

    return check


def _without_port(host: str) -> str:
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0]


@functools.lru_cache(maxsize=64)
def _is_local(name: str) -> bool:
    """True for the names that mean this machine, whatever DNS says."""
    return is_loopback(name) or name.endswith(".localhost") or name == "0.0.0.0"
