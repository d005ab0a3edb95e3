"""The OpenAI-compatible API, with the extra fields that vLLM and SGLang take.

`routes` has the handlers. A handler reads a body, converts it to a `Query`, starts a generation, and writes the reply.

- `requests` has the pydantic model of each route's body. `chat` adds the fields for messages, tools and reasoning, and
  `structured_output` those that ask for a JSON schema, a regular expression or a grammar.
- `unsupported` lists the fields that would change a reply and that pd cannot honour. They get a 501.
- `responses` formats complete replies and chunks, and `streaming` sends the chunks as server-sent events.
- `openapi` generates /openapi.json from the same models. Their class names and docstrings appear there.

A field that could change the reply is never ignored silently: it is honoured, refused by name, or reported as unknown.
"""
