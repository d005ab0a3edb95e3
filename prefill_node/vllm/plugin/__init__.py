"""The KV connector that runs in vLLM's own processes and environment. Its only dependency beyond vLLM's is xxhash.

vLLM loads `connector.PdConnector` once in its scheduler and once in each rank. Each instance first checks vLLM's
configuration with `compatibility`, and then connects to the prefill node over a Unix socket. `messages` defines what
they exchange, and `channels` serves the connection on a thread of its own, so that no step of vLLM waits for it.

- The scheduler's instance holds a finished prompt's blocks until the node frees them, and reports the blocks in use.
- A rank's instance sends KV to decode nodes on the node's commands. `caches` converts each span from vLLM's blocks into
  pd's pages, in a staging buffer, and pd's usual transports send it from there.

Nothing is loaded into vLLM's cache. A prompt's KV is sent only after its whole prefill, not layer by layer, and on
threads that run alongside vLLM's later steps.
"""
