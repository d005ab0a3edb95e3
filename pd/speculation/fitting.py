"""Fits speculation to a node."""

from pd.errors import StartupError
from pd.node.assembly import Assembly


def fit_speculation(assembly: Assembly) -> None:
    if assembly.settings.speculate != "none":
        raise StartupError("--speculate is not built")
