"""The benchmarks' model, in this process."""

from typing import Any

from benchmarks.report import MODEL
from pd.checkpoint.files import ModelFiles
from pd.config.settings import NodeSettings
from pd.core.engine import Engine
from pd.files import cache_directory
from pd.node.loading import build_engine
from pd.node.planning import plan_worker
from pd.node.role import LoadedEngine
from pd.runtime.resources import available_bytes, usable_cores
from pd.worker.spec import WorkerSpec


def model_files() -> ModelFiles:
    return ModelFiles(MODEL, cache_directory())


def load_engine(model: str = MODEL, **changes: Any) -> Engine:
    return load_node(model, **changes).engine


def load_node(model: str = MODEL, **changes: Any) -> LoadedEngine:
    return build_engine("decode", decode_spec(model, **changes), (), lambda text: None)


def decode_spec(model: str = MODEL, **changes: Any) -> WorkerSpec:
    """Returns the spec of a decode worker with a thread for each core that this process may use."""
    settings = NodeSettings(model=model, dtype="bfloat16", kv_tokens=8192, **changes)
    return plan_worker("decode", settings, usable_cores(), available_bytes())
