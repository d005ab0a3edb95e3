"""The ways that a request can fail, whatever API it came through."""

_OF_CODES = (
    "pool_full",
    "no_decode_node",
    "prompt_crashes_nodes",
    "attempts_failed",
    "engine_error",
    "router_stopping",
    "router_full",
)
_OF_STATUSES = {401: "unauthorized", 500: "internal", 501: "unsupported"}
REASONS = ("invalid", "too_long", *_OF_STATUSES.values(), *_OF_CODES)


class RequestError(Exception):
    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param

    def copy(self) -> "RequestError":
        """Each request must raise its own error, since a shared one collects the frames of all that raise it."""
        return RequestError(self.status, self.message, code=self.code, param=self.param)

    @property
    def reason(self) -> str:
        """One of REASONS."""
        if self.code in _OF_CODES:
            return self.code
        if self.status == 403:
            return "unauthorized"
        return "too_long" if self.code == "context_length_exceeded" else _OF_STATUSES.get(self.status, "invalid")


def invalid(param: str | None, message: str) -> RequestError:
    return RequestError(400, message, param=param)


def unavailable(param: str, capability: str) -> RequestError:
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
    return RequestError(429, f"{cause}; try again shortly", code="router_full")


def stopping() -> RequestError:
    return RequestError(503, "this router is stopping", code="router_stopping")
