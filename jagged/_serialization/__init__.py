"""Pickling, `torch.save`, deep copies, and the trip to another process.

A saved JaggedTensor is a call of `jagged._serialization.rebuild(version, state)`. That name, and the meaning of
each version's state, are the file format: docs/saving.md describes them, and neither may change.
"""

from typing import Any

import torch

from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._serialization import copies, formats, processes, structure  # noqa: F401  (`processes` registers itself)
from jagged._tensor.tensor import JaggedTensor


@implements("__reduce_ex__", route=FUNCTION, takes=ANY)
def reduce(func: Any, x: JaggedTensor, protocol: int) -> tuple[Any, ...]:
    return rebuild, (formats.VERSION, formats.encode(structure.take_apart(x), copies.attributes_of(x)))


def rebuild(version: int, state: dict[str, Any]) -> JaggedTensor:
    parts, attributes = formats.decode(version, state)
    try:
        x = structure.assemble(parts)
        copies.set_attributes(x, attributes)
    except ValueError as error:
        raise formats.damaged(str(error).partition(";")[0]) from None  # the rest is advice on building a tensor
    return x


torch.serialization.add_safe_globals([rebuild])
