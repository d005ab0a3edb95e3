"""A prefill node whose engine is a stock vLLM, which runs as the node's child process.

To routers and decode nodes it is a prefill node like any other, with the same role. Only the engine differs.

`startup` puts the parts together. `compatibility` rejects the settings and models that cannot work, `environment` finds
vLLM's Python and makes pd's packages importable there, and `process` starts vLLM's server on a private socket. vLLM
loads the KV connector in `plugin`, in its scheduler and in each rank. Each of those dials the node's `connectors`.

A prompt then goes this way:

1. `engine` posts it to vLLM as a completion of one token.
2. When it is computed, the scheduler's connector keeps its blocks from being freed, and names them to the node.
3. The role has each rank's connector copy the KV to the decode node, converted from vLLM's blocks to pd's pages.
4. When the transfer has ended, the node tells the scheduler's connector to free the blocks.
"""
