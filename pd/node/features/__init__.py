"""Installs the optional features into a node: one module for each, with one `install_...` function.

The logic of a feature lives in its own package, which knows nothing of nodes: pd.kv_offload, pd.sparse_kv,
pd.spec_decode or pd.compression. The function here reads the settings, does nothing if the feature is off, and
otherwise builds its parts and adds them to the EngineBuilder. There are two main places to attach:

- A StepHook runs around each step of the engine. Sparse KV and speculative decoding are hooks.
- A RoleWrapper stands before the node's role, and sees the routers' messages first. KV offloading holds a request back
  until its pages are prefetched, and prompt compression answers CompressPrompt.

pd.node.loading.FEATURES lists the functions in the order in which they run. Sparse KV must follow KV offloading, since
it swaps pages out to the same store. Settings that cannot work together were refused earlier, by
pd.config.compatibility and pd.node.preflight.
"""
