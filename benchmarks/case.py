"""What one line of the benchmark compares."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch

BACKWARD = ", backward"  # follows the operator's name
_PIECE = 1 << 26


@dataclasses.dataclass(frozen=True)
class Peer:
    run: Callable[[], Any]
    read: Callable[[Any], Any] = lambda result: result  # untimed: into the form of the expected answer


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    run: Callable[..., torch.Tensor]  # the public call, on `inputs`
    inputs: tuple[torch.Tensor, ...]
    reference: Callable[..., torch.Tensor]  # plain torch on the inputs' values: the answer, and a peer
    bytes_moved: int
    backward_bytes: int  # 0 if the backward pass only makes views
    bars: tuple[float, float] | None = (1.10, 1.5)  # times the floor: for wide tokens, and for narrow ones
    peers: dict[str, Peer] = dataclasses.field(default_factory=dict)
    exact: bool = True  # False where the order of a sum affects the rounding
    allowance: float = 0  # microseconds on top of the forward bar, for a call that must read its result's size

    def prepare_backward(self) -> tuple[Callable[[], tuple[torch.Tensor, ...]], torch.Tensor]:
        """A backward pass that can be repeated, and the gradient that it starts from."""
        inputs = [tensor.detach().requires_grad_() for tensor in self.inputs]
        output = self.run(*inputs)
        grad = torch.randn_like(output)
        return lambda: torch.autograd.grad(output, inputs, grad, retain_graph=True), grad


def pieces(found: torch.Tensor, expected: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """For comparisons, whose temporaries would take tens of GiB on a whole padded tensor in float64."""
    assert found.shape == expected.shape
    return zip(found.flatten().split(_PIECE), expected.flatten().split(_PIECE), strict=True)


def assert_rounded(found: torch.Tensor, expected: torch.Tensor) -> None:
    """The largest error, and their sum, are a few roundings. An absolute bound would pass zeros for a long softmax."""
    sums, tops = torch.zeros(2, 2, dtype=torch.float64, device=found.device)
    for ours, wanted in pieces(found.detach(), expected.detach()):
        assert torch.equal(ours.isfinite(), wanted.isfinite())
        both = torch.stack([ours - wanted, wanted]).nan_to_num(0, 0, 0).abs()
        sums, tops = sums + both.sum(1, dtype=torch.float64), tops.maximum(both.amax(1))
    for error, size in (sums, tops):
        assert error <= max(3 * torch.finfo(found.dtype).eps, 1e-5) * size


@functools.cache
def fbgemm() -> Any:
    """FBGEMM's operators, or None if it is not installed."""
    if importlib.util.find_spec("fbgemm_gpu") is None:
        return None
    importlib.import_module("fbgemm_gpu")
    importlib.import_module("fbgemm_gpu.sll")
    return torch.ops.fbgemm
