"""A node process, whether it prefills or decodes. This is the only package that puts the rest of pd together.

Start-up runs in `startup`, and has three stages:

1. `planning` reads the model's config, and makes a WorkerSpec with a MemoryPlan. `preflight` checks the features.
2. `loading` builds the Worker on every rank, and any second model on rank 0. It then allocates the KV cache. On a GPU,
   `self_test` follows.
3. On rank 0, `builder.EngineBuilder` adds the scheduler, and each module of `features` installs itself if it is turned
   on. The result is a LoadedEngine. Every other rank goes on to run rank 0's commands, in `follower`.

A role (prefill_node.role or decode_node.role) then speaks the protocol around that engine. `role` defines its
interface, and the NodeContext through which it reaches the routers and the ranks. These run around it:

- `server` has the status routes and `metrics`, and makes the node's Hello.
- `service` is the event loop: it runs the engine's steps, ticks the role, and drains on SIGTERM.
- `routers` keeps a connection to each router. `membership` handles their messages, and sends heartbeats with `hints`.

So a request arrives in `routers`, passes `membership` to the role, and is submitted to the engine. `service.EngineLoop`
steps the engine, and gives each step's tokens back to the role.
"""
