"""Whether a decode node should read a prompt itself, by what the nodes have measured."""

import math

from router.cluster.nodes import NodeState
from router.cluster.request import Request

UNMEASURED_BELOW = 16
SLIGHT_SHARE = 0.25
"""Reading that lengthens one step by this share of it is always worth saving a handoff."""

MAX_DISTURBANCE_S = 0.25
"""The most that one prompt may delay running streams in all, while prefill keeps up."""

SPILL_TOKENS = 1024
"""While it does not, a decode node has up to this many to read: its steps have arithmetic to spare."""

SPILL_SLOWDOWN = 4
"""A decode node that reads more slowly than this, beside the prefill node, is no help."""


def local_prefill_threshold(request: Request, decode: NodeState, prefill: NodeState) -> int:
    """The length of suffix at which reading it on the decode node starts to cost more waiting than it saves."""
    here, there = decode.load.step_times, prefill.load.step_times
    if not there.prefill_token_s:
        return UNMEASURED_BELOW
    token_s = here.prefill_token_s or there.prefill_token_s

    uncached = prefill.uncached_tokens(request)
    remote_s = uncached * there.prefill_token_s + prefill.transfer_s + here.decode_step_s
    # A busy prefill node is no reason to disturb streams, unless the request goes on from a reply of this node's.
    if prefill.backlog_tokens and (not here.num_decoding or decode.uncached_tokens(request) < uncached):
        remote_s += there.prefill_step_s / 2

    # Each stream waits as long as the request does. Where none runs, one may begin at any moment.
    reading_s = remote_s / (1 + max(1, here.num_decoding))
    if here.num_decoding:
        reading_s = min(reading_s, MAX_DISTURBANCE_S)
    tokens = max(reading_s, SLIGHT_SHARE * here.decode_step_s) / token_s - decode.backlog_tokens

    # This prompt would hold up those that the prefill node has, if they outlast both it and the step in flight.
    is_behind = prefill.backlog_tokens > max(uncached, there.prefill_step_s / there.prefill_token_s)
    if is_behind and token_s <= SPILL_SLOWDOWN * there.prefill_token_s:
        tokens = max(tokens, min(uncached + 1, SPILL_TOKENS - decode.backlog_tokens))
    return math.ceil(min(max(0, tokens), request.length))
