"""Without a GPU, a stand-in for the pool runs the same steps on the same buffers, and spoils them as a pool would."""

import pytest
import torch

from jagged._replay import graphed
from jagged._replay.pool import Captured, Pool


def spoiled(shape, dtype, device):
    """NaN, or an index that is out of any range."""
    is_whole = not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)
    return torch.full(shape, torch.iinfo(dtype).max // 3 if is_whole else torch.nan, dtype=dtype, device=device)


def as_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class HostPool(Pool):
    def __init__(self, device):
        self.device, self.occupant, self.last = device, lambda: None, None

    @staticmethod
    def serves(device):
        return True

    def warm_up(self, run):
        pass

    def capture(self, run, forms):
        inputs, outputs = [spoiled(*form, self.device) for form in forms], []

        def replay():
            graph = getattr(run, "__self__", None)  # of a forward pass
            if graph is not None:
                for memory in self.last.saved if self.last not in (None, graph) else ():
                    memory.fill_(255)
                self.last = graph
            results = run(inputs)
            for old, new in zip(outputs, results, strict=False):
                as_bytes(old).copy_(as_bytes(new))
            outputs[:] = outputs or results

        return Captured(replay, inputs, outputs)

    def released(self, captured):
        return captured


class SpoilingPool(Pool):
    def released(self, captured):
        self.vacate()
        captured = super().released(captured)
        for x in captured.inputs:
            x.copy_(spoiled(x.shape, x.dtype, x.device))
        return captured


@pytest.fixture(autouse=True)
def _pool(monkeypatch):
    monkeypatch.setattr(graphed, "Pool", SpoilingPool if torch.cuda.is_available() else HostPool)
