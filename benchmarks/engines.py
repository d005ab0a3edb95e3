"""The benchmarks' model, in this process."""

from typing import Any

from benchmarks.report import MODEL
from pd.checkpoint.files import ModelFiles
from pd.config import NodeSettings
from pd.engine import Engine
from pd.folders import cache_folder
from pd.models.families import parse_config
from pd.node.loading import load_parts
from pd.node.resources import available_bytes, usable_cores
from pd.node.role import Parts
from pd.node.sizing import size_node


def model_files() -> ModelFiles:
    return ModelFiles(MODEL, cache_folder())


def load_engine(model: str = MODEL, **changes: Any) -> Engine:
    return load_node(model, **changes).engine


def load_node(model: str = MODEL, **changes: Any) -> Parts:
    """With a thread for each core that this process may use."""
    settings = NodeSettings(model=model, dtype="bfloat16", kv_tokens=8192, **changes)
    files = ModelFiles(model, cache := cache_folder(settings.cache_dir))
    config = parse_config(files.config())
    size = size_node(settings, config, 1, usable_cores(), available_bytes())
    return load_parts("decode", settings, config, files, size, cache, (), lambda text: None)
