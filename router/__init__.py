"""The router: an OpenAI-compatible HTTP server that places requests on prefill and decode nodes.

The router has a tokenizer but no weights, and no KV passes through it. A request goes this way:

1. `api` reads and validates the HTTP body, and turns it into a `Query`, which belongs to no particular API.
2. `generation` tokenizes the query with `text`, and makes one `Request` for each choice of each prompt.
3. `cluster` queues each request, gets it a lease on a decode node, and has a prefill node send its KV there.
4. The decode node's tokens come back through `cluster`. `generation` detokenizes and parses them, and `api` writes
   the reply.

`limits` bounds the memory and the threads that requests use, `monitor` keeps the metrics and serves the status page,
and `service` puts all of them together on one event loop. With --router-workers, several such processes share the
HTTP port, as `pd.runtime.router_workers` describes.

Each part imports only those before it in this order: errors, query, limits, text, cluster, monitor, generation, api,
service.
"""
