"""A device that steps as a GPU does, but with the CPU's kernels."""

import torch

from pd.backends.device import Device


class QueuedDevice(Device):
    """Uploads copy their inputs, batches are padded to graph sizes, and the engine overlaps its steps.

    `QueuedDevice.replayed` lists the size of each replay on the latest instance. `QueuedDevice.waited_for` is how many
    of those had been launched before the latest event that was waited for.
    """

    is_asynchronous = True
    graph_batch_sizes = (4, 8, 32)

    def __init__(self, ops):
        super().__init__(ops)
        QueuedDevice.replayed = []
        QueuedDevice.waited_for = 0

    def record_event(self):
        launched = len(QueuedDevice.replayed)
        return lambda: setattr(QueuedDevice, "waited_for", launched)

    def upload(self, array):
        return torch.tensor(array)

    def capture(self, function, max_rows):
        replay = super().capture(function, max_rows)
        return lambda rows: QueuedDevice.replayed.append(rows) or replay(rows)
