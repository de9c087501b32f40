"""A signature says what each axis of an operator's tensors is to it, as that of a NumPy gufunc does.

    "... m n -> ... m m|n, ... m|n, ... m|n n"    the thin SVD
    "N c h w, grid=N y x _ -> N c y x"            grid_sample

Operands come in the order of the parameters, or by name; a tensor that is not listed is shared by all rows. A label in
upper case is a loop axis, whose entries the operator treats independently, and `...` is any number of those. It acts
along the other axes. A result's axis is ragged if a label that it names is, so `_` has a fixed size. If one result is
described, all have that form.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from jagged._tensor.signatures import Call

Labels = list[str]


class Signature(NamedTuple):
    """For one call, with a label for each axis. An operand of a lower rank broadcasts, and has the last of its own."""

    operands: dict[str, Labels]  # by the name of the parameter
    results: list[Labels]


def is_loop(label: str) -> bool:
    return label[0].isupper()


def parse(call: Call, text: str) -> Signature:
    inputs, outputs = text.split("->")
    operands, loops = {}, 0
    for place, entry in enumerate(inputs.split(",")):
        name, _, words = entry.strip().rpartition("=")
        name, labels = name or call.parameters[place], words.split()
        if isinstance(operand := call[name], torch.Tensor):
            spare = operand.dim() - len(labels) + ("..." in labels)
            if spare < 0 or (spare and "..." not in labels):
                count = f"{'at least ' * ('...' in labels)}{operand.dim() - spare}"
                raise ValueError(f"{call.name}: {name} needs {count} axes, but its shape is {list(operand.shape)}")
            operands[name], loops = labels, max(loops, spare)

    def spelled_out(labels: Labels) -> Labels:
        return " ".join(labels).replace("...", " ".join(f"N{k}" for k in range(loops))).split()

    results = [spelled_out(entry.split()) for entry in outputs.split(",")]
    return Signature({name: spelled_out(labels) for name, labels in operands.items()}, results)


def axes(rank: int, dims: Iterable[int]) -> Labels:
    """Labels for an operator that acts along `dims` alone."""
    acted_on = {dim % max(rank, 1) for dim in dims}
    return [f"a{dim}" if dim in acted_on else f"N{dim}" for dim in range(rank)]


def written(operands: Sequence[Labels], result: Labels) -> str:
    return f"{', '.join(map(' '.join, operands))} -> {' '.join(result)}"
