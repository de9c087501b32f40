"""Deep copies, and the Python attributes that a copy or a file keeps."""

import copy
from typing import Any

import torch

from jagged._base import torch_private
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._serialization.structure import as_leaf
from jagged._structure import levels, offsets_cache
from jagged._tensor.autograd import make_current
from jagged._tensor.tensor import JaggedTensor, build


def _is_internal(x: JaggedTensor, name: str) -> bool:
    """Whether an attribute is the tensor's own state: a private name of its class, or nn.Parameter's mark."""
    return name in ("_layout", "_is_param") or (name.startswith("_") and hasattr(type(x), name))


def attributes_of(x: JaggedTensor) -> dict[str, Any]:
    return {name: item for name, item in vars(x).items() if not _is_internal(x, name)}


def set_attributes(x: JaggedTensor, attributes: dict[str, Any]) -> None:
    if internal := [name for name in attributes if _is_internal(x, name)]:
        raise ValueError(f"the attributes {internal} would replace the tensor's own state")
    vars(x).update(attributes)


@implements("__deepcopy__", route=FUNCTION, takes=ANY)
def deepcopy(func: Any, x: JaggedTensor, memo: dict[int, Any]) -> JaggedTensor:
    if not x.is_leaf:
        raise RuntimeError("only a JaggedTensor that is a graph leaf can be deep-copied; detach() it first")
    make_current(x)
    x._layout.require_current(x._values)
    layout = levels.with_offsets(x._layout, lambda own: offsets_cache.copied(own, lambda _: copy.deepcopy(own, memo)))
    if isinstance(x, torch.nn.Parameter):  # as in `Parameter.__deepcopy__`: a clone, with no gradient or attributes
        clone: Any = x.detach().clone()
        return as_leaf(build(clone._values, layout, clone.stride()), x.requires_grad, is_parameter=True)
    result = memo[id(x)] = build(copy.deepcopy(x._values, memo), layout, x.stride())
    result.requires_grad_(x.requires_grad)
    with torch_private.torch_function_on():  # or the JaggedTensors among these would get torch's own deep copy
        grad, attributes = copy.deepcopy(x.grad, memo), copy.deepcopy(attributes_of(x), memo)
    result.grad = grad
    set_attributes(result, attributes)
    return result
