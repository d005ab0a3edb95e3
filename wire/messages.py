"""Defines every control message, grouped by sender and receiver. docs/internals/protocol.md says when each is sent.

The fields of NodeStats and Hello, and the values of Reason, reach users through `/pool_status` and the metrics.
In messages, KV validation (comparing an external engine's KV with a decode node's own) is called a *check*.
"""

from enum import StrEnum
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from wire.kv.layout import Frozen, Layout
from wire.kv.plan import RankPair

PROTOCOL_VERSION = 2
MAX_TOP_LOGPROBS = 20
MAX_CHECK_TOKENS = 2**16
CHECKS_KV = "checks_kv"
"""The capability of a decode node that can validate KV, and so takes a Reserve with `check`."""

DRAINED = "it was drained"
"""The detail of a goodbye at the end of a drain."""

Role = Literal["prefill", "decode"]
FinishReason = Literal["stop", "length"]
Uint64 = Annotated[int, Field(ge=0, lt=2**64)]
Seconds = Annotated[FiniteFloat, Field(ge=0)]
TokenIds = Annotated[tuple[NonNegativeInt, ...], Field(fail_fast=True)]
TopLogprobs = tuple[tuple[NonNegativeInt, float], ...]  # (token id, logprob)


class AttemptId(NamedTuple):
    """Names one try at serving a request. A failover or retry starts a new attempt, with the next number."""

    request: str
    number: int


class TenancyId(NamedTuple):
    """Names one tenancy for all time: the decode node's incarnation, a slot, and the count of that slot's uses."""

    incarnation: str
    slot: int
    generation: int


class WriterId(NamedTuple):
    """Names one writer of a tenancy: a pair of ranks, and the link that its bytes travel on."""

    tenancy_id: TenancyId
    ranks: RankPair
    link: str


class Endpoint(Frozen):
    """The address at which one rank of a decode node listens for one transport."""

    transport: str
    rank: NonNegativeInt = 0
    address: str


class TransferTarget(Frozen):
    """Everything that a prefill node needs to send KV to a decode node."""

    control: str  # the address of its control socket for writers
    key: str = Field(repr=False)  # Writers prove it on every connection. It is new at each start.
    endpoints: tuple[Endpoint, ...]
    layout: Layout
    on_device: bool = False  # whether the pool is on a GPU, which selects the checksum (see wire.kv.checksum)


class Grammar(Frozen):
    """The constraint on a structured output."""

    source: str  # in any form that llguidance takes
    end_tokens: TokenIds  # allowed once the grammar is satisfied
    reasoning_tokens: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """The tokens that open and close reasoning. The reply may start with reasoning, which is not constrained."""

    starts_in_reasoning: bool = False  # The prompt has opened the reasoning already.


class SamplingParams(Frozen):
    """How one sequence's tokens are sampled, and when it stops."""

    seed: Uint64
    choice: Uint64 = 0  # which of the prompt's `n` choices this is
    temperature: float = Field(default=1.0, ge=0, allow_inf_nan=False)
    top_k: NonNegativeInt = 0
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: FiniteFloat = 0.0
    frequency_penalty: FiniteFloat = 0.0
    repetition_penalty: FiniteFloat = Field(default=1.0, gt=0)
    logit_bias: tuple[tuple[NonNegativeInt, FiniteFloat], ...] = ()
    grammar: Grammar | None = None
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: bool = False
    min_tokens: NonNegativeInt = 0
    max_tokens: PositiveInt
    stop_tokens: TokenIds = ()

    @property
    def is_penalized(self) -> bool:
        """True if a presence, frequency or repetition penalty is in effect."""
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def referenced_tokens(self) -> TokenIds:
        """Every token id that these parameters name, so that a node can check them against its vocabulary."""
        tokens = self.stop_tokens + tuple(token for token, _ in self.logit_bias)
        if self.grammar is not None:
            tokens += self.grammar.end_tokens + (self.grammar.reasoning_tokens or ())
        return tokens


class Token(NamedTuple):
    """A token with its logprob and the top alternatives. Logprobs are the model's own, before any logits processor."""

    id: NonNegativeInt
    logprob: float
    top: TopLogprobs = ()


class TokenDetails(Frozen):
    """The part of one attempt's output that most steps do not have. See `wire.token_outputs.TokenOutput`."""

    row: NonNegativeInt  # which attempt of the Tokens message this is about
    top: tuple[TopLogprobs, ...]  # for each of its new tokens
    finish: FinishReason | None
    used_sparse_kv: bool
    cached_tokens: NonNegativeInt
    prompt_logprobs: tuple[Token, ...]


class Reason(StrEnum):
    """Why a node declined or failed an attempt, or rejected a writer."""

    BUSY = "busy"
    CANCELLING = "cancelling"
    TOO_LONG = "too_long"
    DUPLICATE_RANK = "duplicate_rank"
    STALE = "stale"
    INCOMPATIBLE = "incompatible"
    BAD_GRAMMAR = "bad_grammar"

    @property
    def is_final(self) -> bool:
        """True if sending the same message again cannot succeed. Only BUSY and CANCELLING are temporary."""
        return self not in (Reason.BUSY, Reason.CANCELLING)


class StepTimes(Frozen):
    """The backlog and step times from which a router predicts a node's delays. A time is 0 until it is measured."""

    backlog_tokens: NonNegativeInt = 0  # prompt tokens that are still to be prefilled
    num_decoding: NonNegativeInt = 0  # sequences that generate here, including those still to be prefilled
    prefill_token_s: Seconds = 0.0  # what a prompt token adds to a step
    decode_step_s: Seconds = 0.0  # a step that only decodes
    prefill_step_s: Seconds = 0.0  # a step that prefills


class NodeStats(Frozen):
    """A node's gauges and counters, sent with every heartbeat."""

    requests: int = 0
    pages_held: int = 0
    pages_cached: int = 0  # in the prefix cache, and held by no sequence
    waiting: int = 0  # sequences that wait for pages; on a decode node, those that were preempted
    preemptions: int = 0
    prompt_tokens_computed: int = 0
    tokens_cached: int = 0
    tokens_generated: int = 0
    steps: int = 0
    busy_s: Seconds = 0.0
    waited_s: Seconds = 0.0  # summed over sequences: the time that each would have saved by running alone
    sent_bytes: dict[str, int] = Field(default_factory=dict)  # by transport
    sending_s: dict[str, Seconds] = Field(default_factory=dict)
    kv_bytes_received: int = 0
    foreign_handoffs: int = 0  # handoffs from external engines, such as vLLM; "foreign" means external
    bad_checksums: int = 0
    fences: int = 0
    rejections: dict[Reason, int] = Field(default_factory=dict)  # of writers
    events: dict[str, int] = Field(default_factory=dict)  # the counters of optional features
    step_times: StepTimes = StepTimes()


# From a node to a router.


class Hello(Frozen):
    """A node asks to join, and describes its model, its KV cache and its limits."""

    type: Literal["hello"] = "hello"
    layout_version: int
    role: Role
    node: str
    incarnation: str  # new at each start of the node
    config_digest: str  # a hash of the model's architecture
    fingerprint: str  # a hash of the architecture, weights and dtypes, which nodes must share to exchange KV
    arithmetic_id: str  # Nodes with the same one compute the same bits.
    profile: str  # the model's `model_type`
    engine: str
    capabilities: dict[str, bool]
    layout: Layout
    pages_total: PositiveInt
    pages_offloaded: NonNegativeInt = 0  # the most that KV offloading holds
    compress_above: PositiveInt | None = None  # It answers CompressPrompt for longer prompts.
    # An external engine gets no work until its KV for a prompt this long is validated.
    check_tokens: int = Field(default=0, ge=0, le=MAX_CHECK_TOKENS)
    max_requests: PositiveInt
    transports: tuple[str, ...]
    target: TransferTarget | None  # on a decode node
    host: str
    pid: int
    url: str


class Heartbeat(Frozen):
    """A node reports its statistics, its live attempts for this router, and the changes to its prefix cache."""

    type: Literal["heartbeat"] = "heartbeat"
    stats: NodeStats
    attempts: tuple[AttemptId, ...]
    hint_epoch: NonNegativeInt = 0  # rises each time that the node starts to list all its page hashes
    hint_sequence: NonNegativeInt = 0  # counts the epoch's heartbeats from 0
    prefixes_added: tuple[bytes, ...] = ()
    prefixes_evicted: tuple[bytes, ...] = ()
    draining: bool = False


class Goodbye(Frozen):
    """The node is about to exit."""

    type: Literal["goodbye"] = "goodbye"
    detail: str
    drained: bool


class Reserved(Frozen):
    """A decode node has granted a Reserve, and says whether it needs KV from a prefill node."""

    type: Literal["reserved"] = "reserved"
    attempt: AttemptId
    tenancy_id: TenancyId
    cached_tokens: NonNegativeInt
    needs_transfer: bool


class RequestDeclined(Frozen):
    """A node has not taken a Reserve or a Prefill."""

    type: Literal["declined"] = "declined"
    attempt: AttemptId
    reason: Reason
    detail: str


class Prefilled(Frozen):
    """A prefill node has written all the KV of an attempt, and the decode node has acknowledged it."""

    type: Literal["prefilled"] = "prefilled"
    attempt: AttemptId
    waited_s: Seconds = 0.0  # before its first chunk
    transfer_s: Seconds = 0.0  # after its last


class Checked(Frozen):
    """A decode node has compared an external engine's KV with its own. `mismatch` is None if they agree."""

    type: Literal["checked"] = "checked"
    attempt: AttemptId
    mismatch: str | None


class Tokens(Frozen):
    """A decode node delivers one step's tokens for this router's attempts, as arrays. See `wire.token_outputs`."""

    type: Literal["tokens"] = "tokens"

    # These have one row for each attempt.
    requests: tuple[str, ...]
    attempt_numbers: tuple[int, ...]
    first_indices: tuple[NonNegativeInt, ...]
    counts: tuple[PositiveInt, ...]

    # These have all the tokens, attempt by attempt.
    ids: TokenIds
    logprobs: tuple[float, ...]

    details: tuple[TokenDetails, ...] = ()

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        rows = len(self.requests)
        if not rows == len(self.attempt_numbers) == len(self.first_indices) == len(self.counts):
            raise ValueError("the arrays differ in their number of attempts")
        if not sum(self.counts) == len(self.ids) == len(self.logprobs):
            raise ValueError("the arrays differ in their number of tokens")
        if any(each.row >= rows or len(each.top) != self.counts[each.row] for each in self.details):
            raise ValueError("the details do not fit their attempt")
        return self


class Failed(Frozen):
    """An attempt has ended on this node with an error."""

    type: Literal["failed"] = "failed"
    attempt: AttemptId
    detail: str
    retry: bool  # whether a new attempt could fare better
    reason: Reason | None = None  # if the request itself is at fault


class PromptCompressed(Frozen):
    """A prefill node answers CompressPrompt with the parts of the prompt to keep."""

    type: Literal["prompt_compressed"] = "prompt_compressed"
    request: str
    kept: tuple[tuple[NonNegativeInt, PositiveInt], ...] = ()  # (start, end), in order; none if it failed
    detail: str = ""


# From a router to a node.


class Welcome(Frozen):
    """The router has accepted a Hello."""

    type: Literal["welcome"] = "welcome"
    incarnation: str = ""  # the router's


class MessageRefused(Frozen):
    """The receiver refuses a Hello, a Drain or a bad frame. It is the one message that every protocol version reads."""

    type: Literal["refused"] = "refused"
    detail: str


class UnknownNode(Frozen):
    """The router got a heartbeat from a node that is no member. That node should say Hello again."""

    type: Literal["unknown_node"] = "unknown_node"


class RouterHeartbeat(Frozen):
    """The router renews the lease of each attempt that it lists."""

    type: Literal["router_heartbeat"] = "router_heartbeat"
    attempts: tuple[AttemptId, ...]
    drain: bool = False
    checking: bool = False  # The node's KV has yet to pass validation.
    resend_hints: NonNegativeInt | None = None  # an epoch of which the router lacks some prefix hints


class Reserve(Frozen):
    """The router asks a decode node to preallocate an attempt's KV, and to generate once that is filled."""

    type: Literal["reserve"] = "reserve"
    attempt: AttemptId
    prompt: TokenIds = Field(min_length=1)
    generated: TokenIds = ()  # by earlier attempts
    sampling: SamplingParams
    local_below: NonNegativeInt  # With fewer uncached tokens than this, the decode node prefills them itself.
    salt: bytes = b""  # enters the page hashes, so that prompts with different salts share no cached KV
    check: bool = False  # Compare the KV that comes with the node's own, and generate nothing.


class Prefill(Frozen):
    """The router asks a prefill node to compute these tokens' KV, and to write it to a decode node's tenancy."""

    type: Literal["prefill"] = "prefill"
    attempt: AttemptId
    tokens: TokenIds = Field(min_length=1)
    tenancy_id: TenancyId
    target: TransferTarget
    salt: bytes = b""
    next_token: NonNegativeInt | None = None  # the token after `tokens`, which the MTP layer's KV depends on
    num_generated: NonNegativeInt = 0  # after a failover; as many of the last `tokens` take the decode formula


class CompressPrompt(Frozen):
    """The router asks a prefill node which parts of a long prompt to keep. With no tokens, it withdraws the request."""

    type: Literal["compress_prompt"] = "compress_prompt"
    request: str
    tokens: TokenIds = ()
    salt: bytes = b""


class Release(Frozen):
    """The router ends an attempt. There is no reply."""

    type: Literal["release"] = "release"
    attempt: AttemptId


# Between an operator and a router.


class Drain(Frozen):
    """An operator asks the router to drain a node."""

    type: Literal["drain"] = "drain"
    incarnation: str


class Draining(Frozen):
    """The router has accepted a Drain."""

    type: Literal["draining"] = "draining"


# From a writer to a decode node.


class Admit(Frozen):
    """A writer asks for permission to write to a tenancy."""

    type: Literal["admit"] = "admit"
    writer_id: WriterId
    incarnation: str  # the writer's own
    fingerprint: str
    layout: Layout
    end_token: PositiveInt
    on_device: bool = False
    from_external_engine: bool = False  # An engine other than pd's computed the KV.


class Written(Frozen):
    """The tokens from `start` up to `end` are in the decode node's pool."""

    type: Literal["written"] = "written"
    writer_id: WriterId
    start: NonNegativeInt
    end: PositiveInt
    checksum: Uint64


class Done(Frozen):
    """The last span is in the decode node's pool, and the writer will write nothing more."""

    type: Literal["done"] = "done"
    writer_id: WriterId
    start: NonNegativeInt
    end: PositiveInt
    checksum: Uint64
    cached_tokens: NonNegativeInt = 0  # those that the writer did not have to compute


class Stopped(Frozen):
    """The writer has given up, has no copy in flight, and will write nothing more."""

    type: Literal["stopped"] = "stopped"
    writer_id: WriterId


# From a decode node to a writer.


class Accepted(Frozen):
    """The writer is admitted, and may write the tokens from `first_token` on into these pages."""

    type: Literal["accepted"] = "accepted"
    writer_id: WriterId
    first_token: NonNegativeInt
    pages: tuple[NonNegativeInt, ...]
    state_offset: NonNegativeInt = 0


class WriterRejected(Frozen):
    """The decode node refuses a writer's Admit or Done. The writer may try again unless the reason is final."""

    type: Literal["rejected"] = "rejected"
    writer_id: WriterId
    reason: Reason
    detail: str


class Received(Frozen):
    """The decode node acknowledges Done, so the writer may free its own pages."""

    type: Literal["received"] = "received"
    writer_id: WriterId


class Cancel(Frozen):
    """The decode node asks the writer to stop, and holds the pages until the writer has stopped or its link is down."""

    type: Literal["cancel"] = "cancel"
    writer_id: WriterId


FromNode = (
    Hello | Heartbeat | Goodbye | Reserved | RequestDeclined | Prefilled | Checked | Tokens | Failed | PromptCompressed
)
FromRouter = (
    Welcome | MessageRefused | UnknownNode | RouterHeartbeat | Reserve | Prefill | CompressPrompt | Release | Draining
)
FromWriter = Admit | Written | Done | Stopped
ToWriter = Accepted | WriterRejected | Received | Cancel
ControlMessage = FromNode | FromRouter | FromWriter | ToWriter | Drain
