"""A device that steps as a GPU does, but with the CPU's kernels."""

import torch

from pd.backends.device import Device


class QueuedDevice(Device):
    """Uploads copy their inputs, batches are padded to graph sizes, and the engine overlaps its steps.

    `QueuedDevice.replayed` lists the size of each replay on the latest instance.
    """

    is_asynchronous = True
    graph_batch_sizes = (4, 8, 32)

    def __init__(self, ops):
        super().__init__(ops)
        QueuedDevice.replayed = []

    def upload(self, array):
        return torch.tensor(array)

    def capture(self, function, max_rows):
        replay = super().capture(function, max_rows)
        return lambda rows: QueuedDevice.replayed.append(rows) or replay(rows)
