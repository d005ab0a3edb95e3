"""Fits tiers to a node."""

from pd.node.assembly import Assembly
from pd.tiers.copier import Copier
from pd.tiers.parking import Parking
from pd.tiers.store import Store


def fit_tiers(assembly: Assembly) -> None:
    if assembly.settings.offload:
        store = Store(int(assembly.settings.offload_host_gib * 2**30), assembly.events)
        assembly.tiers = Parking(store, Copier(assembly.memory, assembly.share.size.layout.page_bytes))
