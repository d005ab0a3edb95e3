"""What surrounds every route: the request id, the checks of origin and API key, CORS, and errors in OpenAI's format."""

import logging
import secrets
import traceback
from collections.abc import Callable
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from pd.config.settings import ApiSettings
from pd.runtime.http import require_key
from pd.runtime.origins import CrossSiteRequest, reject_cross_site
from router.errors import RequestError

RETRY_AFTER_S = 1
REQUEST_ID_HEADER = "x-request-id"
UNKNOWN_FIELDS_HEADER = "x-pd-unknown-fields"

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_RESPONSE_HEADERS = web.RequestKey("headers", dict[str, str])
_ON_FAILURE: web.AppKey[Callable[[RequestError], None]] = web.AppKey("on_failure")

log = logging.getLogger(__name__)


def make_app(settings: ApiSettings, on_failure: Callable[[RequestError], None]) -> web.Application:
    """Returns an application with the middleware and no routes.

    `on_failure` is called for each error that a POST gets.
    """

    def is_origin_allowed(request: web.Request) -> bool:
        return "Origin" in request.headers and not {"*", request.headers["Origin"]}.isdisjoint(settings.allowed_origins)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or not is_origin_allowed(request):
            return await handler(request)
        wanted = request.headers.get("Access-Control-Request-Headers", "")
        allowed = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Allow-Headers": _ascii(wanted)}
        return web.Response(status=204, headers=allowed)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(response_headers(request))
        if settings.allowed_origins:
            response.headers["Vary"] = "Origin"
        if is_origin_allowed(request):
            response.headers["Access-Control-Allow-Origin"] = _ascii(request.headers["Origin"])
            response.headers["Access-Control-Expose-Headers"] = "*"

    check_origin = reject_cross_site(settings, settings.allowed_origins)
    middlewares = [_handle_errors, check_origin, answer_preflight, require_key(settings.api_key)]
    # `BodyIO` decompresses bodies. aiohttp would do so even for those that it discards, without a limit.
    app = web.Application(middlewares=middlewares, handler_args={"auto_decompress": False})
    app[_ON_FAILURE] = on_failure
    app.on_response_prepare.append(add_headers)
    return app


def error_body(error: RequestError) -> dict[str, Any]:
    """Returns the error as JSON, in OpenAI's format."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def record_failure(request: web.Request, failure: RequestError) -> None:
    """Counts an error in the metrics."""
    if request.method == "POST":  # A GET from a port scanner or a browser is not counted.
        request.app[_ON_FAILURE](failure)


def log_crash(request: web.Request) -> RequestError:
    """Logs the unexpected exception that is being handled, and returns the error that the client gets for it."""
    log.exception("%s crashed its handler", response_headers(request)[REQUEST_ID_HEADER])
    return RequestError(500, "the router failed; its log has the cause")


def response_headers(request: web.Request) -> dict[str, str]:
    """Returns the headers that the request's response will have, whether it succeeds or fails.

    The caller may add to them.
    """
    if _RESPONSE_HEADERS not in request:
        request[_RESPONSE_HEADERS] = {REQUEST_ID_HEADER: secrets.token_hex(12)}
    return request[_RESPONSE_HEADERS]


@web.middleware
async def _handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turns any exception from a handler into an error response."""
    try:
        return await handler(request)
    except RequestError as error:
        return _error_response(request, error)
    except CrossSiteRequest as error:
        return _error_response(request, RequestError(403, error.text or "", code="foreign_request"))
    except web.HTTPError as error:
        headers = {name: error.headers[name] for name in ("Allow", "WWW-Authenticate") if name in error.headers}
        failure = RequestError(error.status, f"{error.reason}: {request.method} {request.path:.200}")
        if isinstance(error, web.HTTPUnauthorized):
            failure = RequestError(401, "this route needs `Authorization: Bearer KEY`", code="invalid_api_key")
        return _error_response(request, failure, **headers)
    except web.RequestPayloadError:
        return _error_response(request, RequestError(400, "the body does not match its Transfer-Encoding"))
    except Exception:
        return _error_response(request, log_crash(request))


def _error_response(request: web.Request, failure: RequestError, **headers: str) -> web.Response:
    traceback.clear_frames(failure.__traceback__)  # Its frames hold the body, and may refer back to it.
    record_failure(request, failure)
    if failure.status in (429, 503):
        headers["Retry-After"] = str(RETRY_AFTER_S)
    if failure.status == 501:
        headers["x-should-retry"] = "false"
    return web.json_response(error_body(failure), status=failure.status, headers=headers)


def _ascii(text: str) -> str:
    return text.encode("ascii", "ignore").decode()
