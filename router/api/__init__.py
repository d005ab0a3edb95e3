"""The router's HTTP layer.

The modules here serve any API:

- `middleware` makes the aiohttp application. It adds request ids, checks the origin and the API key, answers CORS
  preflights, and turns a `RequestError` into an error response.
- `body_io` reads request bodies and writes non-streaming replies, within deadlines and a bound on memory.
- `validation` parses JSON into pydantic models, and reports unknown and unsupported fields.
- `sse` writes server-sent events, with keep-alive comments.
- `status` serves /health, /metrics and the other status routes, from the `worker_reports` of all the router's workers.

`openai` builds the OpenAI-compatible routes from them. Another API would be a package beside it, which turns its own
bodies into a `Query` and formats the `ChoiceDelta`s that come back. The modules here never import such a package.
"""
