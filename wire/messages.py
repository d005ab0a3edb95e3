"""Every control message. docs/internals/protocol.md says when each is sent."""

from enum import StrEnum
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from wire.kv.layout import Frozen, Layout
from wire.kv.plan import RankPair

PROTOCOL_VERSION = 2
MAX_TOP_LOGPROBS = 20
MAX_CHECK_TOKENS = 2**16
CHECKS_KV = "checks_kv"
"""The capability of a decode node that takes a Reserve with `check`."""

DRAINED = "it was drained"
"""The detail of a goodbye at the end of a drain."""

Role = Literal["prefill", "decode"]
FinishReason = Literal["stop", "length"]
Uint64 = Annotated[int, Field(ge=0, lt=2**64)]
Seconds = Annotated[FiniteFloat, Field(ge=0)]
TokenIds = Annotated[tuple[NonNegativeInt, ...], Field(fail_fast=True)]


class AttemptId(NamedTuple):
    request: str
    number: int


class TenancyId(NamedTuple):
    """Names one tenancy for all time."""

    incarnation: str
    slot: int
    generation: int


class WriterId(NamedTuple):
    """Names one writer of a tenancy: a pair of ranks, and the link that its bytes travel on."""

    tenancy_id: TenancyId
    ranks: RankPair
    link: str


class Endpoint(Frozen):
    """Where a transport listens."""

    transport: str
    rank: NonNegativeInt = 0
    address: str


class TransferTarget(Frozen):
    """All that a prefill node needs to reach a decode node."""

    control: str
    key: str = Field(repr=False)  # Writers prove it on every connection. It is new at each start.
    endpoints: tuple[Endpoint, ...]
    layout: Layout
    on_device: bool = False  # With the writer's own, this settles the kind of checksum.


class Grammar(Frozen):
    source: str  # in any form that llguidance takes
    end_tokens: TokenIds  # allowed once the grammar is satisfied
    reasoning_tokens: tuple[NonNegativeInt, NonNegativeInt] | None = None
    """The tokens that open and close a thought, which the reply may start with and the grammar does not bind."""

    starts_in_reasoning: bool = False  # The prompt has opened that thought.


class SamplingParams(Frozen):
    seed: Uint64
    choice: Uint64 = 0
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
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def referenced_tokens(self) -> TokenIds:
        of_grammar = (*self.grammar.end_tokens, *(self.grammar.reasoning_tokens or ())) if self.grammar else ()
        return (*self.stop_tokens, *(token for token, _ in self.logit_bias), *of_grammar)


class Token(Frozen):
    """Logprobs are the model's own, before anything that shapes the draw."""

    id: NonNegativeInt
    logprob: float
    top: tuple[tuple[NonNegativeInt, float], ...] = ()


class TokenOutput(Frozen):
    attempt: AttemptId
    first_index: NonNegativeInt
    tokens: tuple[Token, ...] = Field(min_length=1)
    finish: FinishReason | None = None
    used_sparse_kv: bool = False  # By now the sequence has attended to only some of its pages.

    # With the first token:
    cached_tokens: NonNegativeInt = 0  # of the prompt, those that no node had to compute
    prompt_logprobs: tuple[Token, ...] = ()  # each prompt token but the first, if asked for


class Reason(StrEnum):
    BUSY = "busy"
    CANCELLING = "cancelling"
    TOO_LONG = "too_long"
    DUPLICATE_RANK = "duplicate_rank"
    STALE = "stale"
    INCOMPATIBLE = "incompatible"
    BAD_GRAMMAR = "bad_grammar"

    @property
    def is_final(self) -> bool:
        return self not in (Reason.BUSY, Reason.CANCELLING)


class StepTimes(Frozen):
    """What a router needs to foresee a node's delays. A time is 0 until it has been measured."""

    backlog_tokens: NonNegativeInt = 0  # of prompts, still to be read
    num_decoding: NonNegativeInt = 0
    prefill_token_s: Seconds = 0.0  # what a prompt token adds to a step
    decode_step_s: Seconds = 0.0  # a step that reads no prompt
    prefill_step_s: Seconds = 0.0  # one that does


class NodeStats(Frozen):
    requests: int = 0
    pages_held: int = 0
    pages_cached: int = 0  # and not held
    waiting: int = 0  # sequences that wait for pages: on a decode node, the preempted
    preemptions: int = 0
    prompt_tokens_computed: int = 0
    tokens_cached: int = 0
    tokens_generated: int = 0
    steps: int = 0
    busy_s: Seconds = 0.0
    waited_s: Seconds = 0.0  # what sequences lost to each other
    sent_bytes: dict[str, int] = Field(default_factory=dict)  # by transport
    sending_s: dict[str, Seconds] = Field(default_factory=dict)
    kv_bytes_received: int = 0
    foreign_handoffs: int = 0  # from other engines than pd's
    bad_checksums: int = 0
    fences: int = 0
    rejections: dict[Reason, int] = Field(default_factory=dict)  # of writers
    events: dict[str, int] = Field(default_factory=dict)  # what the accelerations have done
    step_times: StepTimes = StepTimes()


# From a node to a router.


class Hello(Frozen):
    type: Literal["hello"] = "hello"
    layout_version: int
    role: Role
    node: str
    incarnation: str
    config_digest: str
    fingerprint: str
    arithmetic_id: str
    profile: str
    engine: str
    capabilities: dict[str, bool]
    layout: Layout
    pages_total: PositiveInt
    pages_offloaded: NonNegativeInt = 0  # the most that its tiers hold
    compress_above: PositiveInt | None = None  # It answers Select, for longer prompts.
    check_tokens: int = Field(default=0, ge=0, le=MAX_CHECK_TOKENS)  # It gets no work until their KV is checked.
    max_requests: PositiveInt
    transports: tuple[str, ...]
    target: TransferTarget | None  # on a decode node
    host: str
    pid: int
    url: str


class Heartbeat(Frozen):
    type: Literal["heartbeat"] = "heartbeat"
    stats: NodeStats
    attempts: tuple[AttemptId, ...]
    hint_epoch: NonNegativeInt = 0  # rises each time that the node starts to list all its prefix keys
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
    type: Literal["reserved"] = "reserved"
    attempt: AttemptId
    tenancy_id: TenancyId
    cached_tokens: NonNegativeInt
    needs_transfer: bool


class RequestDeclined(Frozen):
    type: Literal["declined"] = "declined"
    attempt: AttemptId
    reason: Reason
    detail: str


class Prefilled(Frozen):
    type: Literal["prefilled"] = "prefilled"
    attempt: AttemptId
    waited_s: Seconds = 0.0  # before its first chunk
    transfer_s: Seconds = 0.0  # after its last


class Checked(Frozen):
    type: Literal["checked"] = "checked"
    attempt: AttemptId
    mismatch: str | None


class Tokens(Frozen):
    type: Literal["tokens"] = "tokens"
    outputs: tuple[TokenOutput, ...]


class Failed(Frozen):
    type: Literal["failed"] = "failed"
    attempt: AttemptId
    detail: str
    retry: bool  # whether a new attempt could fare better
    reason: Reason | None = None  # if the request itself is at fault


class PromptCompressed(Frozen):
    type: Literal["selected"] = "selected"
    request: str
    kept: tuple[tuple[NonNegativeInt, PositiveInt], ...] = ()  # runs of tokens, in order; none if it failed
    detail: str = ""


# From a router to a node.


class Welcome(Frozen):
    type: Literal["welcome"] = "welcome"
    incarnation: str = ""  # the router's


class MessageRefused(Frozen):
    """The one message that every protocol version reads."""

    type: Literal["refused"] = "refused"
    detail: str


class UnknownNode(Frozen):
    """The router does not know this node, which should say Hello again."""

    type: Literal["stranger"] = "stranger"


class RouterHeartbeat(Frozen):
    """The router's heartbeat."""

    type: Literal["roster"] = "roster"
    attempts: tuple[AttemptId, ...]
    drain: bool = False
    checking: bool = False
    resend_hints: NonNegativeInt | None = None  # an epoch of which the router lacks some prefix hints


class Reserve(Frozen):
    type: Literal["reserve"] = "reserve"
    attempt: AttemptId
    prompt: TokenIds = Field(min_length=1)
    generated: TokenIds = ()
    sampling: SamplingParams
    local_below: NonNegativeInt
    salt: bytes = b""
    check: bool = False  # Compare the KV that comes with the node's own, and generate nothing.


class Prefill(Frozen):
    type: Literal["prefill"] = "prefill"
    attempt: AttemptId
    tokens: TokenIds = Field(min_length=1)
    tenancy_id: TenancyId
    target: TransferTarget
    salt: bytes = b""
    next_token: NonNegativeInt | None = None  # the last token, for a layer that predicts the one after it


class CompressPrompt(Frozen):
    """Which parts of this prompt should be read? With no tokens, it withdraws the question."""

    type: Literal["select"] = "select"
    request: str
    tokens: TokenIds = ()
    salt: bytes = b""


class Release(Frozen):
    type: Literal["release"] = "release"
    attempt: AttemptId


# Between an operator and a router.


class Drain(Frozen):
    type: Literal["drain"] = "drain"
    incarnation: str


class Draining(Frozen):
    type: Literal["draining"] = "draining"


# From a writer to a decode node.


class Admit(Frozen):
    type: Literal["admit"] = "admit"
    writer_id: WriterId
    incarnation: str  # the writer's own
    fingerprint: str
    layout: Layout
    end_token: PositiveInt
    on_device: bool = False
    from_external_engine: bool = False  # Another engine than pd's computed it.


class Written(Frozen):
    type: Literal["written"] = "written"
    writer_id: WriterId
    start: NonNegativeInt
    end: PositiveInt
    checksum: Uint64


class Done(Frozen):
    """The last span has been written, and the writer will touch nothing more."""

    type: Literal["done"] = "done"
    writer_id: WriterId
    start: NonNegativeInt
    end: PositiveInt
    checksum: Uint64
    cached_tokens: NonNegativeInt = 0  # those that the writer did not have to compute


class Stopped(Frozen):
    type: Literal["stopped"] = "stopped"
    writer_id: WriterId


# From a decode node to a writer.


class Accepted(Frozen):
    type: Literal["accepted"] = "accepted"
    writer_id: WriterId
    first_token: NonNegativeInt
    pages: tuple[NonNegativeInt, ...]
    state_offset: NonNegativeInt = 0


class WriterRejected(Frozen):
    type: Literal["rejected"] = "rejected"
    writer_id: WriterId
    reason: Reason
    detail: str


class Received(Frozen):
    type: Literal["received"] = "received"
    writer_id: WriterId


class Cancel(Frozen):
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
