"""The benchmarks' model, in this process."""

from typing import Any

from benchmarks.report import MODEL
from pd.checkpoint.files import ModelFiles
from pd.config.settings import NodeSettings
from pd.core.engine import Engine
from pd.files import cache_directory
from pd.models.registry import parse_config
from pd.node.loading import build_engine
from pd.node.role import LoadedEngine
from pd.runtime.resources import available_bytes, usable_cores
from pd.worker.memory_plan import plan_node


def model_files() -> ModelFiles:
    return ModelFiles(MODEL, cache_directory())


def load_engine(model: str = MODEL, **changes: Any) -> Engine:
    return load_node(model, **changes).engine


def load_node(model: str = MODEL, **changes: Any) -> LoadedEngine:
    """With a thread for each core that this process may use."""
    settings = NodeSettings(model=model, dtype="bfloat16", kv_tokens=8192, **changes)
    files = ModelFiles(model, cache := cache_directory(settings.cache_dir))
    config = parse_config(files.config())
    size = plan_node(settings, config, 1, usable_cores(), available_bytes())
    return build_engine("decode", settings, config, files, size, cache, (), lambda text: None)
