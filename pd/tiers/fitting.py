"""Fits tiers to a node."""

from pd.errors import StartupError
from pd.node.assembly import Assembly


def fit_tiers(assembly: Assembly) -> None:
    if assembly.settings.offload:
        raise StartupError("--offload is not built")
