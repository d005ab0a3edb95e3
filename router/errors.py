"""The errors that a request can end with, whichever API it came through."""

_REASON_CODES = (
    "pool_full",
    "no_decode_node",
    "prompt_crashes_nodes",
    "attempts_failed",
    "engine_error",
    "router_stopping",
    "router_full",
)
_REASONS_BY_STATUS = {401: "unauthorized", 500: "internal", 501: "unsupported"}
REASONS = ("invalid", "too_long", *_REASONS_BY_STATUS.values(), *_REASON_CODES)


class RequestError(Exception):
    """An error for the client, with its HTTP status. `param` names the field of the body that caused it."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param

    def copy(self) -> "RequestError":
        """Returns a fresh copy.

        Each request must raise its own, since a shared error collects the frames of all that raise it.
        """
        return RequestError(self.status, self.message, code=self.code, param=self.param)

    @property
    def reason(self) -> str:
        """The label under which the error is counted in the metrics. It is one of REASONS."""
        if self.code in _REASON_CODES:
            return self.code
        if self.status == 403:
            return "unauthorized"
        return "too_long" if self.code == "context_length_exceeded" else _REASONS_BY_STATUS.get(self.status, "invalid")


def invalid(param: str | None, message: str) -> RequestError:
    return RequestError(400, message, param=param)


def unavailable(param: str, capability: str) -> RequestError:
    """Returns the 501 for a field that needs a capability that the cluster lacks."""
    message = f"`{param}` needs the capability `{capability}`, which this cluster does not have"
    return RequestError(501, message, code="capability_unavailable", param=param)


def too_long(limit: int, prompt_tokens: int, max_tokens: int | None, why: str = "") -> RequestError:
    reply = "and a reply needs at least one more" if max_tokens is None else f"and max_tokens is {max_tokens}"
    message = f"This model's maximum context length is {limit} tokens{why}. The prompt has {prompt_tokens}, {reply}."
    return RequestError(400, message, code="context_length_exceeded")


def attempts_failed(count: int, last: str) -> RequestError:
    return RequestError(503, f"{count} attempts in a row failed; the last: {last}", code="attempts_failed")


def prompt_crashes_nodes(for_s: float) -> RequestError:
    message = f"nodes keep dying while they compute this prompt, so it is refused for {for_s / 60:g} minutes"
    return RequestError(422, message, code="prompt_crashes_nodes")


def overloaded(cause: str) -> RequestError:
    """Returns the 429 for a router that has run out of memory or connections itself, whatever room the nodes have."""
    return RequestError(429, f"{cause}; try again shortly", code="router_full")


def stopping() -> RequestError:
    return RequestError(503, "this router is stopping", code="router_stopping")
