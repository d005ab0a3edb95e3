"""The cost model that decides between prefill on the decode node and prefill on a prefill node.

Remote prefill costs the request a KV transfer and one more step. Local prefill slows every sequence that the decode
node is running. The model compares the two delays, using the step times that the nodes report.
"""

import math

from router.cluster.nodes import NodeState
from router.cluster.request import Request

UNMEASURED_BELOW = 16
"""The threshold until the prefill node has measured its speed."""

NEGLIGIBLE_STEP_FRACTION = 0.25
"""Local prefill that lengthens one decode step by at most this fraction is always worth saving a handoff."""

MAX_DECODE_DELAY_S = 0.25
"""The most that one prompt may delay the running sequences in total, while the prefill nodes keep up."""

OVERFLOW_PREFILL_TOKENS = 1024
"""While the prefill nodes are behind, a decode node takes a backlog of up to this many prompt tokens, since decode
steps leave compute unused."""

OVERFLOW_MAX_SLOWDOWN = 4
"""A decode node takes none of that overflow if it prefills more than this many times slower than the prefill node."""


def local_prefill_threshold(request: Request, decode: NodeState, prefill: NodeState) -> int:
    """Returns the number of uncached tokens below which the decode node should prefill the prompt itself."""
    local, remote = decode.stats.step_times, prefill.stats.step_times
    if not remote.prefill_token_s:
        return UNMEASURED_BELOW
    token_s = local.prefill_token_s or remote.prefill_token_s

    uncached = prefill.uncached_tokens(request)
    remote_s = uncached * remote.prefill_token_s + prefill.transfer_s + local.decode_step_s
    # The wait for a busy prefill node's current step counts only if the decode node is idle or has more of the prompt
    # cached, as it does in a chat's next turn.
    if prefill.backlog_tokens and (not local.num_decoding or decode.uncached_tokens(request) < uncached):
        remote_s += remote.prefill_step_s / 2

    # Local prefill delays the request and each running sequence alike. At least one is assumed, as one may soon start.
    local_budget_s = remote_s / (1 + max(1, local.num_decoding))
    if local.num_decoding:
        local_budget_s = min(local_budget_s, MAX_DECODE_DELAY_S)
    tokens = max(local_budget_s, NEGLIGIBLE_STEP_FRACTION * local.decode_step_s) / token_s - decode.backlog_tokens

    # The prefill node is behind if its backlog is larger than both this prompt and one of its steps.
    is_behind = prefill.backlog_tokens > max(uncached, remote.prefill_step_s / remote.prefill_token_s)
    if is_behind and token_s <= OVERFLOW_MAX_SLOWDOWN * remote.prefill_token_s:
        tokens = max(tokens, min(uncached + 1, OVERFLOW_PREFILL_TOKENS - decode.backlog_tokens))
    return math.ceil(min(max(0, tokens), request.length))
