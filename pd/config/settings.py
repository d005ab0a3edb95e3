"""Declares every setting once: its type, its bounds, its default, its rules and its help text.

Each field is a flag, a PD_* variable and a TOML key, in that order of precedence. Its docstring is the flag's help
text, and its annotations from `rules.py` say how it combines with other settings, devices and engines.
"""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from pd.config.rules import (
    CpuOnly,
    GpuDefault,
    GpuOnly,
    IgnoredByVllm,
    IgnoredWith,
    Needs,
    SameOnAllRanks,
    SingleRankOnly,
    UnsupportedByVllm,
    UnsupportedWith,
)
from wire.router_workers import MAX_ROUTER_WORKERS

ENV_PREFIX = "PD_"
ANY_ADDRESS = "0.0.0.0"
LAST_PORT = 65535
MAX_RANKS = 128
KV_PORTS = 3
"""A decode node listens on three consecutive ports: for writers' control messages, for tcp links and for ucx links.

Each further rank takes the next three, and uses the last two of them.
"""

Port = Annotated[int, Field(ge=0, le=65535)]
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]  # noqa: PTH111 (it never raises)


def _check_addresses(text: str) -> str:
    for address in text.split(","):
        host, _, port = address.strip().rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) <= 65535:
            raise ValueError("it should be HOST:PORT, or several with commas between them")
    return text


def _check_address(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,253}:[0-9]{1,5}", text) or not 0 < int(text.rpartition(":")[2]) <= LAST_PORT:
        raise ValueError("it should be HOST:PORT")
    if text.startswith(f"{ANY_ADDRESS}:"):
        raise ValueError("it should name one address, which the other hosts dial")
    return text


def _check_ranks(value: object) -> str:
    if not re.fullmatch(r"[0-9]{1,4}(-[0-9]{1,4})?", str(value)):
        raise ValueError("it should be a rank, or a run of them such as 4-7")
    return str(value)


def _check_shell_words(text: str) -> str:
    try:
        shlex.split(text)
    except ValueError as error:
        raise ValueError(f"it cannot be split as a shell would: {error}") from error
    if "\0" in text:
        raise ValueError("it has a NUL character")
    return text


def _check_hosts(hosts: tuple[str, ...]) -> tuple[str, ...]:
    if not all(re.fullmatch(r"\*|([A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?", host) for host in hosts):
        raise ValueError("each should be a name such as llm.example.com or llm.example.com:8443, with no scheme, or *")
    return hosts


def _split(value: Any) -> Any:
    """Splits each string at its commas. Any other value passes unchanged, for pydantic to refuse."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    words = [word.strip() for item in items for word in item.split(",")]
    if not all(words):
        raise ValueError("one of its values is empty")
    return words


StringList = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]
"""Several strings, given with commas between them, as a TOML list, or as separate words after one flag."""


class Settings(BaseSettings):
    """The base of every command's settings. Instances are frozen."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, **_: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Keeps the constructor from reading the environment, which is the job of `load_settings`."""
        return (init_settings,)


class KeySettings(Settings):
    """The settings of every command that serves or calls the HTTP API."""

    api_key: StringList = Field(default=(), repr=False)
    """One or several API keys. All routes but /, /health, /live and /metrics need one. pd's clients send the first."""


class ClusterSettings(KeySettings):
    """The settings of every command that speaks the cluster's protocol."""

    secret_file: UserPath | None = None
    """A file with the cluster secret, or with two secrets during a rotation. Unset: PD_SECRET, or on loopback a
    secret that is generated for this user."""

    cache_dir: UserPath | None = None
    """The directory for compiled kernels, packed weights and this user's secret. Unset: the user's cache directory."""

    drain_timeout: float = Field(default=300.0, ge=0)
    """Seconds that a node's drain may take, or that a stopping router waits for its open responses."""


class ProcessSettings(ClusterSettings):
    """The settings that routers and nodes have in common."""

    model: str = Field(default="HuggingFaceTB/SmolLM2-360M-Instruct", min_length=1)
    """A Hugging Face model name or a local directory."""

    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address that the HTTP server listens on."""

    allowed_hosts: Annotated[StringList, AfterValidator(_check_hosts)] = ()
    """The host names by which clients or a proxy reach the HTTP server, or *. Unset: any name is accepted, unless
    the server listens on loopback without an API key. Then only local names are."""

    cluster_host: str = Field(default="127.0.0.1", min_length=1)
    """The IPv4 address that receives control messages and KV, or 0.0.0.0. Any but loopback needs a secret."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest severity that is logged."""

    log_format: Literal["text", "json"] = "text"
    """The format of log lines. json writes one object on each line."""


class ApiSettings(ProcessSettings):
    """The settings of the OpenAI API: chat templates, parsers, sampling defaults and TLS."""

    served_model_name: StringList = ()
    """The model names that clients may use. Responses carry the first. Unset: the value of --model."""

    max_model_len: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt and its output together. Unset: the model's context length."""

    chat_template: str | None = None
    """A Jinja template or a chat_template.json, as a file or as text. Unset: the checkpoint's template, or pd's
    built-in one for the model."""

    tool_call_parser: Literal["auto", "none", "hermes", "llama3_json", "qwen3_coder", "deepseek_v32", "glm47"] = "auto"
    """The format of the model's tool calls. auto detects it from the chat template."""

    reasoning_parser: Literal["auto", "none", "qwen3", "deepseek_r1", "deepseek_v3", "glm45"] = "auto"
    """The parser for reasoning. Every named parser reads <think> tags. auto uses one if the template has the tags."""

    generation_config: str = "auto"
    """The source of sampling defaults: auto (the checkpoint), none, or a file or the directory that holds it."""

    default_temperature: float | None = Field(default=None, ge=0, le=2)
    """The temperature of requests that do not set it."""

    default_top_p: float | None = Field(default=None, gt=0, le=1)
    """The top_p of requests that do not set it."""

    default_top_k: int | None = Field(default=None, ge=0, lt=2**31)
    """The top_k of requests that do not set it."""

    default_min_p: float | None = Field(default=None, ge=0, le=1)
    """The min_p of requests that do not set it."""

    default_repetition_penalty: float | None = Field(default=None, ge=0.001, le=1000)
    """The repetition_penalty of requests that do not set it."""

    default_presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    """The presence_penalty of requests that do not set it."""

    default_frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    """The frequency_penalty of requests that do not set it."""

    default_max_tokens: int | None = Field(default=None, ge=1)
    """The max_tokens of requests that do not set it."""

    force_include_usage: bool = False
    """End every streamed response with a usage chunk."""

    strict_fields: bool = False
    """Refuse requests with unknown fields, instead of only naming the fields in a response header."""

    allowed_origins: StringList = ()
    """The web origins whose pages may call the API (CORS), or *. Other sites' pages are refused."""

    ssl_certfile: UserPath | None = None
    """A PEM certificate chain. With it the API is served over TLS."""

    ssl_keyfile: Annotated[UserPath | None, Needs("ssl_certfile")] = None
    """The certificate's private key, if it is in a file of its own."""


class RoutingSettings(ApiSettings):
    """The settings that `pd router` and `pd serve` have in common."""

    port: Port = 8000
    """The port of the OpenAI API. 0 picks a free port."""

    router_workers: int = Field(default=1, ge=1, le=MAX_ROUTER_WORKERS)
    """How many router processes serve that port. Each has its own queue of --max-queue, and the next control port."""

    queue_timeout: float = Field(default=30.0, ge=0)
    """Seconds that a request may wait for room on the nodes before it gets a 429."""

    max_queue: int = Field(default=1024, ge=0)
    """How many requests may wait in each router worker. Each choice of each prompt counts as one, and a request gets
    a 429 unless all of them fit."""

    local_prefill_below: int | None = Field(default=None, ge=0, le=2**31)
    """A decode node prefills a prompt itself if fewer than this many of its tokens are uncached. 0 sends every
    prompt to a prefill node. Unset: decided from measured step times."""


class EngineSettings(ProcessSettings):
    """The settings that `pd prefill`, `pd decode` and `pd serve` have in common."""

    transport: Annotated[Literal["auto", "ipc", "shm", "ucx", "tcp"], GpuOnly(when="ipc"), SameOnAllRanks()] = "auto"
    """How KV is transferred. auto takes the first that works for each pair of nodes, and ucx only over RDMA."""

    libucp: Annotated[str | None, Needs("transport", ("auto", "ucx"))] = None
    """The path of UCX's libucp. Unset: the system's library."""

    nic: Annotated[str | None, Needs("transport", ("auto", "ucx"))] = None
    """The RDMA device for ucx, such as mlx5_0:1. Unset: UCX chooses."""

    device: Annotated[Literal["auto", "cpu", "cuda"], SameOnAllRanks(), IgnoredByVllm()] = "auto"
    """The device that runs the model. auto uses GPUs if torch sees any."""

    gpu_memory: Annotated[float, GpuOnly(), IgnoredByVllm()] = Field(default=0.9, gt=0, le=1)
    """The fraction of each GPU's memory that pd may use."""

    tuning_budget: Annotated[float, GpuOnly(), SameOnAllRanks(), IgnoredByVllm()] = Field(
        default=120.0, ge=0, allow_inf_nan=False
    )
    """The most seconds that a GPU node spends on tuning its matmuls at start-up. 0 turns tuning off."""

    matmul: Annotated[Literal["exact", "vendor"], GpuOnly(when="vendor"), IgnoredByVllm()] = "exact"
    """The matmul kernels on a GPU. exact is batch-invariant. vendor uses the GPU maker's library, which is not."""

    backend: Annotated[
        Literal["cpu", "reference"],
        CpuOnly(when="reference"),
        SameOnAllRanks(),
        IgnoredByVllm(),
    ] = "cpu"
    """The backend on the cpu device. cpu runs compiled kernels. reference is plain torch: slow, not batch-invariant."""

    kernels: Annotated[
        Literal["auto", "avx512bf16", "portable"],
        CpuOnly(),
        IgnoredWith("backend", ("reference",)),
        IgnoredByVllm(),
    ] = "auto"
    """The instruction set of the cpu backend. auto takes the best that this processor has."""

    dtype: Annotated[Literal["auto", "bfloat16", "float32"], SameOnAllRanks()] = "auto"
    """The data type of weights and KV cache. auto is float32 for a float32 checkpoint, and otherwise bfloat16."""

    kv_cache_dtype: Annotated[Literal["auto", "fp8"], SameOnAllRanks(), UnsupportedByVllm()] = "auto"
    """The data type of the KV cache. auto follows --dtype. fp8 stores and transfers KV in 8 bits."""

    quantize: Annotated[Literal["none", "int8"], CpuOnly(when="int8"), SameOnAllRanks(), UnsupportedByVllm()] = "none"
    """Weight quantization. int8 rounds the weights to 8 bits as they are loaded."""

    prefill_tp: Annotated[int, IgnoredWith("prefill", (0,))] = Field(default=1, ge=1, le=MAX_RANKS)
    """The tensor-parallel size of a prefill node. Each rank is a process."""

    decode_tp: int = Field(default=1, ge=1, le=MAX_RANKS)
    """The tensor-parallel size of a decode node. Each rank is a process."""

    kv_tokens: Annotated[int | None, SameOnAllRanks(), IgnoredByVllm()] = Field(default=None, ge=16)
    """The size of each node's KV cache, in tokens. Unset: sized from the free memory."""

    threads: Annotated[int | None, IgnoredByVllm()] = Field(default=None, ge=1, le=1024)
    """The compute threads of each rank. Unset: its share of the cores, plus those of idle nodes on its host."""

    chunk_tokens: Annotated[
        int,
        GpuDefault(2048),
        SameOnAllRanks(),
        IgnoredByVllm(),
    ] = Field(default=256, ge=1, le=16384)
    """The most prompt tokens in a step (chunked prefill). On a GPU the default is 2048. On a CPU it is 1024 for
    DeepSeek-V3."""

    shared_chunk_tokens: Annotated[int, GpuDefault(128)] = Field(default=12, ge=1, le=16384)
    """The most prompt tokens in a step that also decodes. On a GPU the default is 128, as for DeepSeek-V3."""

    max_sequences: Annotated[int, GpuDefault(256), SameOnAllRanks()] = Field(default=64, ge=1, le=4096)
    """How many requests a decode node holds at once. On a GPU the default is 256."""

    prefill_queue: Annotated[
        int,
        GpuDefault(32),
        IgnoredWith("prefill", (0,)),
        SameOnAllRanks(),
    ] = Field(default=8, ge=1, le=4096)
    """How many requests a prefill node holds at once. On a GPU the default is 32."""

    max_writers: int = Field(default=512, ge=1)
    """How many KV transfers a decode node admits at once. Further senders are told to retry."""

    stall_timeout: Annotated[float, SameOnAllRanks()] = Field(default=30.0, ge=1, le=86400)
    """Seconds without progress inside a step, after which a node dumps its stacks and exits."""

    speculate: Annotated[
        Literal["none", "ngram", "draft", "mtp"],
        Needs("draft_model", when="draft"),
        UnsupportedWith("resident_tokens", when="mtp"),
        SameOnAllRanks(),
        UnsupportedByVllm(when="mtp"),
    ] = "none"
    """The drafter for speculative decoding: n-gram lookup in the context, --draft-model, or the checkpoint's
    multi-token-prediction layer. Outputs stay the same."""

    draft_model: Annotated[str | None, Needs("speculate", ("draft",))] = Field(default=None, min_length=1)
    """For --speculate draft: a small model with the same vocabulary."""

    draft_tokens: Annotated[
        int,
        Needs("speculate"),
        GpuDefault(128),
        SameOnAllRanks(),
    ] = Field(default=22, ge=1, le=256)
    """The most draft tokens that a step verifies, over all its sequences. On a GPU the default is 128."""

    offload: Annotated[bool, SingleRankOnly(), UnsupportedByVllm()] = False
    """Offload pages that the KV cache evicts to host memory, and from there to disk."""

    offload_host_gib: Annotated[float, Needs("offload")] = Field(default=1.0, ge=0, le=2**20)
    """For --offload: the host memory of each node, in GiB."""

    offload_disk_gib: Annotated[float, Needs("offload")] = Field(default=8.0, ge=0, le=2**20)
    """For --offload: the disk space of each node, in GiB. 0 turns the disk tier off."""

    offload_dir: Annotated[UserPath | None, Needs("offload"), IgnoredWith("offload_disk_gib", (0,))] = None
    """For --offload: the directory of the disk tier. Unset: inside the cache directory."""

    resident_tokens: Annotated[
        int | None,
        Needs("offload"),
        UnsupportedByVllm(),
    ] = Field(default=None, ge=128, le=2**31)
    """Sparse KV (lossy, needs --offload): a longer sequence attends to only this many of its tokens at a time."""

    compress_above: Annotated[
        int | None,
        Needs("compress_model"),
        IgnoredWith("prefill", (0,)),
        UnsupportedByVllm(),
    ] = Field(default=None, ge=256, le=2**31)
    """Prompt compression (lossy): of a longer prompt, only what --compress-model scores highest is prefilled."""

    compress_keep: Annotated[float, Needs("compress_above")] = Field(default=0.25, gt=0, lt=1)
    """For --compress-above: the fraction of a prompt that is kept."""

    compress_model: Annotated[str | None, Needs("compress_above")] = Field(default=None, min_length=1)
    """For --compress-above: a small model with the same vocabulary."""

    def tp(self, role: str) -> int:
        """Returns the tensor-parallel size of a node in this role."""
        return self.prefill_tp if role == "prefill" else self.decode_tp


class RouterSettings(RoutingSettings):
    """The settings of `pd router`."""

    control_port: Port = 8001
    """The port that nodes connect to. Each further router worker takes the next port. 0 picks free ports."""


class NodeSettings(EngineSettings):
    """The settings of `pd prefill` and `pd decode`."""

    status_port: Port = 0
    """The port of the node's status routes. 0 picks a free port."""

    kv_port: int = Field(default=0, ge=0, le=65535 - (KV_PORTS - 1))
    """The first of the ports on which a decode node receives KV. Each rank takes three. 0 picks free ports."""

    advertise_host: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.-]{1,253}$")
    """The address or name at which others reach this node. Unset: --cluster-host, or with 0.0.0.0 the address that
    faces a router."""

    router: Annotated[str, AfterValidator(_check_addresses)] = "127.0.0.1:8001"
    """The router's control address, or several with commas between them. A name stands for all its addresses."""

    node_id: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    """The node's name. Unset: its role and process id."""

    host_nodes: int = Field(default=1, ge=1, le=1024)
    """How many nodes share this host's cores and memory."""

    leader: Annotated[Annotated[str, AfterValidator(_check_address)] | None, UnsupportedByVllm()] = None
    """For a node on several hosts: the HOST:PORT at which its rank 0 listens for the others."""

    local_ranks: Annotated[Annotated[str, BeforeValidator(_check_ranks)] | None, UnsupportedByVllm()] = None
    """For a node on several hosts: the ranks that this command starts, such as 0-3."""

    engine: Literal["pd", "vllm"] = "pd"
    """The engine of a prefill node. With vllm, the node starts a stock vLLM and prefills with it."""

    vllm_python: Annotated[UserPath | None, Needs("engine", ("vllm",))] = None
    """For --engine vllm: the Python of vLLM's environment. Unset: that of the vllm command on the PATH."""

    vllm_flags: Annotated[
        Annotated[str, AfterValidator(_check_shell_words)] | None,
        Needs("engine", ("vllm",)),
    ] = Field(default=None, repr=False)
    """For --engine vllm: flags for `vllm serve`, quoted as for a shell. They can also follow a lone --."""


class ServeSettings(EngineSettings, RoutingSettings):
    """The settings of `pd serve`, which passes them on to its router and its nodes."""

    prefill: int = Field(default=1, ge=0, le=256)
    """How many prefill nodes to start. With 0, decode nodes prefill their own prompts."""

    decode: int = Field(default=1, ge=1, le=256)
    """How many decode nodes to start."""


class StatusSettings(KeySettings):
    """The settings of `pd status` and `pd probe`."""

    url: str = "http://127.0.0.1:8000"
    """The router's URL."""


class DrainSettings(ClusterSettings, StatusSettings):
    """The settings of `pd drain`."""

    node_id: str | None = None
    """The node's name, as `pd status` shows it."""


ALL_FIELDS = (
    ServeSettings.model_fields | RouterSettings.model_fields | NodeSettings.model_fields | DrainSettings.model_fields
)
"""The fields of all commands, by name."""

SECRET_SETTINGS = frozenset(name for name, field in ALL_FIELDS.items() if not field.repr)
"""The settings that may hold a key or a token. No message shows their values."""


def flag(name: str) -> str:
    """Returns a setting's command-line flag."""
    return f"--{name.replace('_', '-')}"


def variable(name: str) -> str:
    """Returns a setting's environment variable."""
    return f"{ENV_PREFIX}{name.upper()}"
