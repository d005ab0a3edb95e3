"""Fits compression to a node."""

from pd.errors import StartupError
from pd.node.assembly import Assembly


def fit_compression(assembly: Assembly) -> None:
    if assembly.settings.compress_above:
        raise StartupError("--compress-above is not built")
