"""Every setting, declared once. Each is a flag, a PD_* variable and a TOML key, in that order of precedence."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

ENV_PREFIX = "PD_"
ANY_ADDRESS = "0.0.0.0"
LAST_PORT = 65535
MAX_RANKS = 128
KV_PORTS = 3
"""A decode node listens for writers' control messages, for tcp links and for ucx links, in that order.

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


def _check_words(text: str) -> str:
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
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    words = [word.strip() for item in items for word in item.split(",")]
    if not all(words):
        raise ValueError("one of its values is empty")
    return words


StringList = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]
"""Given with commas between them, as a list, or after one flag."""


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, **_: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """`load_settings` alone reads the environment."""
        return (init_settings,)


class KeySettings(Settings):
    api_key: StringList = Field(default=(), repr=False)
    """One or several keys, of which all routes but /, /health, /live and /metrics need one. Clients send the first."""


class ClusterSettings(KeySettings):
    """What every command that speaks the cluster's protocol takes."""

    secret_file: UserPath | None = None
    """A file with the cluster secret, or two during a rotation. Unset: PD_SECRET, or on loopback this user's own."""

    cache_dir: UserPath | None = None
    """Where compiled kernels, packed weights and this user's secret are kept. Unset: the user's cache folder."""

    drain_timeout: float = Field(default=300.0, ge=0)
    """Seconds that a drain may take, or a router's last streams."""


class ProcessSettings(ClusterSettings):
    model: str = Field(default="HuggingFaceTB/SmolLM2-360M-Instruct", min_length=1)
    """A Hugging Face name or a folder."""

    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address that HTTP listens on."""

    allowed_hosts: Annotated[StringList, AfterValidator(_check_hosts)] = ()
    """The names that clients or a proxy reach HTTP by, or *. Unset: any, but only local ones on keyless loopback."""

    cluster_host: str = Field(default="127.0.0.1", min_length=1)
    """The IPv4 address that control messages and KV come to, or 0.0.0.0. Any but loopback needs a secret."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""

    log_format: Literal["text", "json"] = "text"
    """json: one object a line."""


class ApiSettings(ProcessSettings):
    served_model_name: StringList = ()
    """The names that clients may call the model. Replies have the first. Unset: as it was given."""

    max_model_len: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt and its reply. Unset: the model's context."""

    chat_template: str | None = None
    """A Jinja template or a chat_template.json, as a file or as text. Unset: the checkpoint's, or pd's own for it."""

    tool_call_parser: Literal["auto", "none", "hermes", "llama3_json", "qwen3_coder", "deepseek_v32", "glm47"] = "auto"
    """How the model writes tool calls. auto: as its template shows."""

    reasoning_parser: Literal["auto", "none", "qwen3", "deepseek_r1", "deepseek_v3", "glm45"] = "auto"
    """Each name means that the model thinks inside <think> tags. auto: if its template has them."""

    generation_config: str = "auto"
    """Where sampling defaults come from. auto: the checkpoint. none: nowhere. Else a file or its folder."""

    default_temperature: float | None = Field(default=None, ge=0, le=2)
    """For requests that do not set it."""

    default_top_p: float | None = Field(default=None, gt=0, le=1)
    """For requests that do not set it."""

    default_top_k: int | None = Field(default=None, ge=0, lt=2**31)
    """For requests that do not set it."""

    default_min_p: float | None = Field(default=None, ge=0, le=1)
    """For requests that do not set it."""

    default_repetition_penalty: float | None = Field(default=None, ge=0.001, le=1000)
    """For requests that do not set it."""

    default_presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    """For requests that do not set it."""

    default_frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    """For requests that do not set it."""

    default_max_tokens: int | None = Field(default=None, ge=1)
    """For requests that do not set it."""

    force_include_usage: bool = False
    """End every stream with a usage chunk."""

    strict_fields: bool = False
    """Refuse unknown fields, and do not just name them in a header."""

    allowed_origins: StringList = ()
    """The web origins whose pages may call the API, or *. Other sites' pages are refused."""

    ssl_certfile: UserPath | None = None
    """A PEM certificate chain. With it the API is served over TLS."""

    ssl_keyfile: UserPath | None = None
    """Its private key, if that is in a file of its own."""


class RoutingSettings(ApiSettings):
    port: Port = 8000
    """The port of the OpenAI API. 0: any free one."""

    queue_timeout: float = Field(default=30.0, ge=0)
    """Seconds that a request may wait for room in the pools, before a 429."""

    max_queue: int = Field(default=1024, ge=0)
    """How many requests may wait. Each choice of each prompt counts as one. What does not fit whole gets a 429."""

    local_prefill_below: int | None = Field(default=None, ge=0, le=2**31)
    """The decode node prefills an uncached suffix shorter than this. 0: never for its length. Unset: as measured."""


class EngineSettings(ProcessSettings):
    transport: Literal["auto", "ipc", "shm", "ucx", "tcp"] = "auto"
    """How KV travels. auto: for each pair of nodes the first that works, with ucx only over RDMA."""

    libucp: str | None = None
    """The path of UCX's libucp. Unset: the system's."""

    nic: str | None = None
    """The RDMA device for ucx, such as mlx5_0:1. Unset: UCX chooses."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """What runs the model. auto: the GPUs, if torch sees any."""

    gpu_memory: float = Field(default=0.9, gt=0, le=1)
    """The share of each GPU's memory that pd may take."""

    matmul: Literal["exact", "vendor"] = "exact"
    """vendor: on a GPU, use its maker's library, whose answers depend on the batch."""

    backend: Literal["cpu", "reference"] = "cpu"
    """On the cpu device. cpu: compiled kernels. reference: plain torch, slow and not exact."""

    kernels: Literal["auto", "avx512bf16", "portable"] = "auto"
    """The cpu back end's instructions. auto: the best that this processor has."""

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Of weights and KV. auto: float32 for a float32 checkpoint, else bfloat16."""

    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """auto: the dtype above. fp8: keep and send KV in 8 bits."""

    quantize: Literal["none", "int8"] = "none"
    """int8: round the weights to 8 bits as they are loaded."""

    prefill_tp: int = Field(default=1, ge=1, le=MAX_RANKS)
    """How many ranks, each a process, share the model of a prefill node."""

    decode_tp: int = Field(default=1, ge=1, le=MAX_RANKS)
    """The same for a decode node."""

    kv_tokens: int | None = Field(default=None, ge=16)
    """The size of each node's pool. Unset: from the memory that is free."""

    threads: int | None = Field(default=None, ge=1, le=1024)
    """Each rank's threads. Unset: its share of the cores, and those of idle nodes on its host."""

    chunk_tokens: int = Field(default=256, ge=1, le=16384)
    """Prompt tokens in a step. On a GPU the default is 2048."""

    shared_chunk_tokens: int = Field(default=12, ge=1, le=16384)
    """Prompt tokens in a step of a decode node that has streams running. On a GPU the default is 128."""

    max_sequences: int = Field(default=64, ge=1, le=4096)
    """How many requests a decode node holds at once. On a GPU the default is 256."""

    prefill_queue: int = Field(default=8, ge=1, le=4096)
    """How many requests a prefill node holds at once."""

    max_writers: int = Field(default=512, ge=1)
    """How many transfers a decode node admits at once. Others are told to come back."""

    stall_timeout: float = Field(default=30.0, ge=1, le=86400)
    """Seconds without progress inside a step, after which a node dumps its stacks and exits."""

    speculate: Literal["none", "ngram", "draft", "mtp"] = "none"
    """What guesses tokens ahead: the context, --draft-model, or the checkpoint's own layer. Answers stay the same."""

    draft_model: str | None = Field(default=None, min_length=1)
    """For --speculate draft: a small model with the same vocabulary."""

    draft_tokens: int = Field(default=22, ge=1, le=256)
    """The most guesses that a step verifies, over all its streams. On a GPU the default is 128."""

    offload: bool = False
    """Keep pages that leave the pool in host memory, and then in a folder."""

    offload_host_gib: float = Field(default=1.0, ge=0, le=2**20)
    """For --offload: each node's host memory."""

    offload_disk_gib: float = Field(default=8.0, ge=0, le=2**20)
    """For --offload: each node's share of the folder. 0: use none."""

    offload_dir: UserPath | None = None
    """For --offload: the folder. Unset: in the cache folder."""

    resident_tokens: int | None = Field(default=None, ge=128, le=2**31)
    """Lossy, with --offload: a longer sequence attends to only this many of its tokens at a time."""

    compress_above: int | None = Field(default=None, ge=256, le=2**31)
    """Lossy: of a longer prompt, the model reads only what --compress-model scores highest."""

    compress_keep: float = Field(default=0.25, gt=0, lt=1)
    """For --compress-above: the share of a prompt that is read."""

    compress_model: str | None = Field(default=None, min_length=1)
    """For --compress-above: a small model with the same vocabulary."""

    def tp(self, role: str) -> int:
        return self.prefill_tp if role == "prefill" else self.decode_tp


class RouterSettings(RoutingSettings):
    control_port: Port = 8001
    """The port that nodes dial. 0: any free one."""


class NodeSettings(EngineSettings):
    status_port: Port = 0
    """The port of the node's status routes. 0: any free one."""

    kv_port: int = Field(default=0, ge=0, le=65535 - (KV_PORTS - 1))
    """The first of a decode node's ports for prefill nodes, three for each rank. 0: any free ones."""

    advertise_host: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.-]{1,253}$")
    """The address or name that others reach this node at. Unset: the one bound, or on 0.0.0.0 that facing a router."""

    router: Annotated[str, AfterValidator(_check_addresses)] = "127.0.0.1:8001"
    """The router's control address, or several with commas between them. A name stands for all its addresses."""

    node_id: str | None = Field(default=None, pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    """The node's name. Unset: its role and process id."""

    host_nodes: int = Field(default=1, ge=1, le=1024)
    """How many nodes share this host's cores and memory."""

    leader: Annotated[str, AfterValidator(_check_address)] | None = None
    """For a node on several hosts: the HOST:PORT at which its rank 0 listens for the others."""

    local_ranks: Annotated[str, BeforeValidator(_check_ranks)] | None = None
    """For a node on several hosts: the ranks that this command starts, such as 0-3."""

    engine: Literal["pd", "vllm"] = "pd"
    """What a prefill node computes with. vllm: a stock vLLM, which the node starts."""

    vllm_python: UserPath | None = None
    """For --engine vllm: the Python of vLLM's environment. Unset: that of the vllm on the PATH."""

    vllm_flags: Annotated[str, AfterValidator(_check_words)] | None = Field(default=None, repr=False)
    """For --engine vllm: flags for `vllm serve`, quoted as for a shell. They can also follow a lone --."""


class ServeSettings(EngineSettings, RoutingSettings):
    prefill: int = Field(default=1, ge=0, le=256)
    """How many prefill nodes to start. 0: decode nodes read their own prompts."""

    decode: int = Field(default=1, ge=1, le=256)
    """How many decode nodes to start."""


class StatusSettings(KeySettings):
    url: str = "http://127.0.0.1:8000"
    """The router's URL."""


class DrainSettings(ClusterSettings, StatusSettings):
    node_id: str | None = None
    """The node's name, as `pd status` shows it."""


ALL_FIELDS = (
    ServeSettings.model_fields | RouterSettings.model_fields | NodeSettings.model_fields | DrainSettings.model_fields
)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def variable(name: str) -> str:
    return f"{ENV_PREFIX}{name.upper()}"
