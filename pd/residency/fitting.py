"""Fits residency to a node."""

from pd.errors import StartupError
from pd.node.assembly import Assembly


def fit_residency(assembly: Assembly) -> None:
    if assembly.settings.resident_tokens:
        raise StartupError("--resident-tokens is not built")
