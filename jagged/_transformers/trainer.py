"""The Trainer gathers predictions and labels into arrays, so there they are padded."""

from collections.abc import Callable
from typing import Any

from jagged._base import torch_private
from jagged._tensor.tensor import JaggedTensor


def pad_across_processes(
    original: Callable[..., Any], owner: Any, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
) -> Any:
    """A method of accelerate's, which the Trainer calls on each batch's outputs."""
    if any(isinstance(x, JaggedTensor) for x in torch_private.tree_leaves(tensor)):
        side = "left" if pad_first else "right"
        tensor = torch_private.tree_map_only(JaggedTensor, lambda x: x.to_dense(pad_index, padding_side=side), tensor)
    return original(owner, tensor, dim, pad_index, pad_first)


def pad_to_max_len(original: Callable[..., Any], trainer: Any, tensor: Any, max_length: int) -> Any:
    """Labels and generated tokens get -100, as the collator would have given them and the Trainer does."""
    return original(trainer, tensor.to_dense(-100) if isinstance(tensor, JaggedTensor) else tensor, max_length)
