"""Generates /openapi.json. The schemas of the bodies come from the pydantic models that validate them."""

from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from pd.config.capabilities import LOSSY_FEATURES
from router.api.openai.requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeChatBody, TokenizeTextBody
from router.api.openai.responses import Json
from router.api.validation import ApiModel

_POSTS: dict[str, tuple[str, list[type[ApiModel]], list[str]]] = {  # the summary, the bodies, the reply's keys
    "/v1/chat/completions": ("Continue a chat, as OpenAI's does.", [ChatBody], ["id", "choices", "usage"]),
    "/v1/completions": ("Continue prompts, as OpenAI's does.", [CompletionBody], ["id", "choices", "usage"]),
    "/tokenize": ("Turn text or a chat into token ids.", [TokenizeTextBody, TokenizeChatBody], ["count", "tokens"]),
    "/detokenize": ("Turn token ids into text.", [DetokenizeBody], ["prompt"]),
}
_GETS = {
    "/v1/models": ("List the model's names.", ["data"]),
    "/capabilities": ("Say what the cluster can do.", ["protocol_version", "profile", "engine", "capabilities"]),
    "/pool_status": ("List the nodes.", ["nodes", "queued"]),
    "/health": ("200 if a request can be served, else 503.", ["status"]),
    "/live": ("200 while the process works.", ["status"]),
}
_LOSSY = {
    "type": "array",
    "items": {"enum": list(LOSSY_FEATURES)},
    "description": "The lossy modes that touched the reply, if any. A stream's chunks have it from when it is known.",
}


def openapi_document() -> Json:
    bodies = [body for _, body_types, _ in _POSTS.values() for body in body_types]
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )

    paths = {path: {"get": _operation(summary, keys)} for path, (summary, keys) in _GETS.items()}
    for path, (summary, body_types, keys) in _POSTS.items():
        schema = {"anyOf": [references[body_type, "validation"] for body_type in body_types]}
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {"post": _operation(summary, keys) | {"requestBody": body}}
        if path.startswith("/v1"):
            content = paths[path]["post"]["responses"]["200"]["content"]
            content["application/json"]["schema"]["properties"] = {"lossy": _LOSSY}
            content["text/event-stream"] = {}

    return {
        "openapi": "3.1.0",
        "info": {"title": "pd", "version": version("pd-serve")},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(summary: str, keys: list[str]) -> Json:
    """Describes one route. `keys` are those that its successful reply always has."""

    def reply(description: str, required: list[str]) -> Json:
        schema = {"type": "object", "required": required}
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    failure = reply("An error, in OpenAI's envelope.", [] if keys == ["status"] else ["error"])
    return {"summary": summary, "responses": {"200": reply("The reply.", keys), "default": failure}}
