"""What both recording and replaying must know of operators: which operands must hold valid values."""

from typing import Any

import torch

CHECK_PROBABILITIES = {
    "binary_cross_entropy": ("self", "target"),
    "multinomial": ("self",),
    "bernoulli": ("self",),
    "bernoulli_": ("p",),
    "poisson": ("self",),
}


def index_sizes(name: str, arguments: dict[str, Any]) -> dict[tuple[str, int | None], Any]:
    """For each operand that holds indices, by its parameter and its place in a list: the size of what it indexes."""
    if name == "embedding":
        return {("indices", None): arguments["weight"].shape[0]}
    if name == "embedding_dense_backward":
        return {("indices", None): arguments["num_weights"]}
    if "::" in name:
        return {}
    if "index" in arguments and hasattr(arguments["index"], "shape") and "dim" in arguments:
        return {("index", None): (*arguments["self"].shape, 1)[arguments["dim"] % max(len(arguments["self"].shape), 1)]}
    if type(indices := arguments.get("indices", 0)) in (list, tuple):
        sizes, dim = {}, 0
        for place, index in enumerate(indices):
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                dim += len(index.shape) - 1
            elif index is not None:
                sizes["indices", place] = arguments["self"].shape[dim]
            dim += 1
        return sizes  # type: ignore[return-value]
    if name.startswith(("nll_loss", "multi_margin_loss")):
        return {("target", None): arguments["self"].shape[min(1, len(arguments["self"].shape) - 1)]}
    return {}


def literal(data: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor(data, dtype=dtype, device=device)


def upload(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    return x.to(device)
