"""Sleep mode on a CPU. What level 2 discards comes back as zeros, as fresh GPU pages do."""

import torch


class Sleeping:
    def __init__(self, worker):
        self.worker = worker
        torch.accelerator.get_memory_info = lambda: (0, 0)

    def suspend(self, discardable=()):
        for weight in self.worker.get_model().parameters():
            if weight.untyped_storage().data_ptr() in discardable:
                weight.data.zero_()

    def resume(self, tags=None):
        pass
