"""Matrix products. Each names the axes of its operands, and leaves the rest to `contract`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._base.checks import positive_dim, require_tensor
from jagged._ops.library import ragged
from jagged._ops.product import Matrix, multiply
from jagged._rules.generic.dtypes import autocast_off, is_autocast, promoted
from jagged._rules.generic.features import last_axes, last_axis, on_first_values, trailing_features
from jagged._rules.lowering import Declaration, lowered_call
from jagged._rules.lowering.batch import is_split
from jagged._rules.matmul.contraction import contract, in_one_dtype
from jagged._rules.matmul.labels import unnamed
from jagged._rules.registry import ANY, FUNCTION, RAGGED_AXES, implements
from jagged._structure import levels
from jagged._structure.layout import STANDARD_AXES, sequences
from jagged._tensor import dispatch
from jagged._tensor.autograd import is_recorded, unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap_result
from jagged._tensor.wrapper import Wrapper
from jagged_kernels.common.operands import Pairs

_MATRICES = Declaration(RAGGED_AXES, acts_on=2, broadcasts=True)
_LEAST_FLOAT16_FACTOR = 1 / 16  # under a smaller one, ordinary values become subnormal and lose their digits


def by_own_matrix(op: str, x: JaggedTensor, matrices: torch.Tensor, index: torch.Tensor | None = None) -> JaggedTensor:
    """`x [B, j, K]` times `matrices [B, K, N]`, or times those that `index` names. The caller checks the sizes."""
    values, matrices = in_one_dtype(op, (unwrap(x), matrices))
    rows = ragged(x._offsets, values.size(0), x._layout.max_len)
    out = multiply(Matrix(values.unsqueeze(1), rows), Matrix(matrices.unsqueeze(1)), None, index)
    return wrap_result(out.squeeze(1), x._layout)


def _has_own_matrix(x: torch.Tensor, other: torch.Tensor) -> bool:
    if type(x) is not JaggedTensor or isinstance(other, Wrapper) or other.dim() != 3 or x.dim() != 3:
        return False
    rows, width, _ = other.shape
    return (
        x._layout.is_sequences
        and x._layout.axes == STANDARD_AXES
        and rows == x._layout.rows != 1
        and width == x.size(2)
    )


def _sums_over_rows(x: torch.Tensor, y: torch.Tensor) -> bool:
    if not (type(x) is type(y) is JaggedTensor and x.dim() == y.dim() == 3):
        return False
    return (x._layout.axes, y._layout.axes) == ((0, 2), STANDARD_AXES) and x._layout.offsets is y._layout.offsets


def _summed_over_rows(x: JaggedTensor, y: JaggedTensor) -> torch.Tensor:
    """`x [B, M, j]` times `y [B, j, N]`, on the same offsets."""
    left, right = in_one_dtype("matmul", (unwrap(x), unwrap(y)))
    rows = ragged(x._offsets, min(left.size(0), right.size(0)), x._layout.max_len)
    return multiply(Matrix(left.unsqueeze(1), None, rows), Matrix(right.unsqueeze(1), rows)).squeeze(1)


def _of_heads(x: Any, y: Any) -> JaggedTensor | None:
    """The two products of attention: `[B, H, j, D] @ [B, H, D, k]`, and `[B, H, j, k] @ [B, H, k, D]`."""
    if not (type(x) is type(y) is JaggedTensor and type(x._values) is torch.Tensor and y._layout.is_sequences):
        return None
    own, other, left, right = x._layout, y._layout, x._values, y._values
    if right.dim() != 3 or own.rows != other.rows:
        return None
    if (own.axes, other.axes) == ((0, 2), (0, 3)) and left.shape[1:] == right.shape[1:]:
        lines, columns = ragged(x._offsets, len(left), own.max_len), ragged(y._offsets, len(right), other.max_len)
        left, right = in_one_dtype("matmul", (unwrap(x), unwrap(y)))
        layout = levels.crossing("matmul", (own, other), (0, 2, 3))
        pairs = Pairs(layout.starts, layout.count)
        return wrap_result(multiply(Matrix(left, lines), Matrix(right, None, columns), pairs), layout)
    if (own.axes, other.axes) != ((0, 2, 3), (0, 2)) or own.is_nested or left.shape[1:] != right.shape[1:2]:
        return None
    queries, keys = own.ragged
    if keys.offsets is not y._offsets or keys.total != len(right):
        return None
    own.require_current(left)
    lines, inner = (ragged(axis.offsets, axis.total, axis.bound) for axis in own.ragged)  # type: ignore[arg-type]
    left, right = in_one_dtype("matmul", (unwrap(x), unwrap(y)))
    out = multiply(Matrix(left, lines, inner, Pairs(own.starts, own.count)), Matrix(right, inner))
    return wrap_result(out, sequences(queries.offsets, own.rows, queries.bound, other.axes))


@implements("matmul", "__matmul__", "linalg_matmul", takes=ANY)
def matmul(func: Any, input: torch.Tensor, other: torch.Tensor) -> Any:
    require_tensor(input, "matmul: the left operand", 1)
    require_tensor(other, "matmul: the right operand", 1)
    # The commonest cases skip the labels, which cost more host time than their kernels may take.
    if other.dim() <= 2 and type(input) is JaggedTensor and not isinstance(other, Wrapper) and trailing_features(input):
        return last_axes(1, torch.matmul, input, other)
    if is_split(input) or is_split(other):
        if input.dim() > 1 and other.dim() > 1:
            return lowered_call(_MATRICES, matmul, func, input, other)
        result = matmul(func, input[None], other) if input.dim() == 1 else matmul(func, input, other[:, None])
        with torch_private.torch_function_on():
            return result.squeeze(-2 if input.dim() == 1 else -1)
    if _has_own_matrix(input, other):
        return by_own_matrix("matmul", input, other)  # type: ignore[arg-type]
    if _sums_over_rows(input, other):
        return _summed_over_rows(input, other)  # type: ignore[arg-type]
    if (product := _of_heads(input, other)) is not None:
        return product
    m, n = "m" * (input.dim() > 1), "n" * (other.dim() > 1)
    stack = unnamed(max(input.dim(), other.dim()) - 2)
    left, right = (stack[len(stack) - max(operand.dim() - 2, 0) :] for operand in (input, other))
    return contract(func, (input, other), (f"{left}{m}k", f"{right}k{n}"), stack + m + n, exact="k", contiguous=True)


@implements("__rmatmul__", route=FUNCTION, takes=ANY)
def reflected_matmul(func: Any, right: torch.Tensor, other: torch.Tensor) -> Any:
    return matmul(torch.matmul, other, right)


def _of_fixed_ranks(func: Any, operands: Sequence[torch.Tensor], labels: Sequence[str], output: str) -> Any:
    if any(operand.dim() != len(own) for operand, own in zip(operands, labels, strict=True)):
        raise ValueError(
            f"{name_of(func)}: the operands need {len(labels[0])} and {len(labels[1])} axes, but their shapes are "
            f"{list(operands[0].shape)} and {list(operands[1].shape)}; matmul takes any number"
        )
    return contract(func, operands, labels, output, exact="bk", contiguous=True)


def _require_own_dtype(func: Any, out_dtype: torch.dtype | None) -> None:
    if out_dtype is not None:
        raise unsupported(func, "with out_dtype")


@implements("bmm", takes=ANY)
def bmm(func: Any, input: torch.Tensor, mat2: torch.Tensor, out_dtype: torch.dtype | None = None) -> Any:
    _require_own_dtype(func, out_dtype)
    if (is_split(input) or is_split(mat2)) and input.dim() == mat2.dim() == 3 and input.size(0) == mat2.size(0):
        return dispatch.call(torch.matmul, input, mat2)
    if _has_own_matrix(input, mat2):
        return by_own_matrix(name_of(func), input, mat2)  # type: ignore[arg-type]
    return _of_fixed_ranks(func, (input, mat2), ("bmk", "bkn"), "bmn")


# Not in dispatch: a composite operator that gets to these has flattened its operands by their padded sizes.
@implements("mm", route=FUNCTION, takes=RAGGED_AXES)
def mm(func: Any, input: torch.Tensor, mat2: torch.Tensor, out_dtype: torch.dtype | None = None) -> Any:
    _require_own_dtype(func, out_dtype)
    return _of_fixed_ranks(func, (input, mat2), ("mk", "kn"), "mn")


@implements("mv", route=FUNCTION, takes=RAGGED_AXES)
def mv(func: Any, input: torch.Tensor, vec: torch.Tensor) -> Any:
    with autocast_off(input.device, not is_autocast("mv", input.device)):
        return _of_fixed_ranks(func, (input, vec), ("mk", "k"), "m")


@implements("baddbmm", takes=ANY)
def baddbmm(
    func: Any,
    input: torch.Tensor,
    batch1: torch.Tensor,
    batch2: torch.Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
) -> Any:
    with torch_private.torch_function_on():
        input, batch1, batch2 = in_one_dtype("baddbmm", (input, batch1, batch2))
        if batch1.dtype is torch.float16 and out_dtype is None and isinstance(alpha, float) and 0 < abs(alpha) < 1:
            if abs(alpha) < _LEAST_FLOAT16_FACTOR:
                with autocast_off(batch1.device):
                    return torch.baddbmm(input.float(), batch1.float(), batch2.float(), beta=beta, alpha=alpha).half()
            # Torch scales before it rounds, so alpha keeps attention scores finite. A power of 2 scales exactly.
            power = 2.0 ** math.floor(math.log2(abs(alpha)))
            batch1, alpha = batch1 * power, alpha / power
    if isinstance(batch1, Wrapper) or isinstance(batch2, Wrapper):
        product = bmm(func, batch1, batch2, out_dtype)
    else:
        _require_own_dtype(func, out_dtype)
        product = torch.bmm(batch1, batch2)
    _require_addable("baddbmm", input, product)
    with torch_private.torch_function_on():
        if beta != 0:
            return torch.add(input if beta == 1 else input * beta, product, alpha=alpha)
        if is_recorded(input) or (isinstance(input, Wrapper) and not isinstance(product, Wrapper)):
            # Its values are ignored, NaN included, but it still gives its rows and gets a gradient of zeros.
            return torch.add(input.masked_fill(product.new_ones((), dtype=torch.bool), 0), product, alpha=alpha)
        return product if alpha == 1 else product * alpha


@implements("baddbmm_", route=FUNCTION, takes=ANY)
def baddbmm_(func: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = baddbmm(torch.baddbmm, input, *args, **kwargs)
    with torch_private.torch_function_on():
        return input.copy_(result)


def _require_addable(op: str, addend: torch.Tensor, product: torch.Tensor) -> None:
    """The addend may not enlarge the product. Ragged axes are checked when the two are added."""
    exempt = {axis - t.dim() for t in (addend, product) if isinstance(t, Wrapper) for axis in t._layout.ragged_dims}
    dims = (dim for dim in range(-addend.dim(), 0) if dim not in exempt)
    if addend.dim() > product.dim() or any(addend.size(dim) not in (1, product.size(dim)) for dim in dims):
        raise ValueError(f"{op}: {list(addend.shape)} does not broadcast to the product's shape, {list(product.shape)}")


@implements("linear", takes=RAGGED_AXES, acts_on=1, specialize=last_axis)
def linear(func: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    is_shared = not (isinstance(weight, Wrapper) or isinstance(bias, Wrapper))
    if is_shared and type(input) is JaggedTensor and trailing_features(input):
        return on_first_values(func, input, weight, bias)
    if not isinstance(input, Wrapper) or not is_shared:
        raise unsupported(func, "other than as its first operand")
    if weight.dim() not in (1, 2):
        raise ValueError(f"linear: the weight needs 1 or 2 axes, but its shape is {list(weight.shape)}")
    stack, n = unnamed(input.dim() - 1), "n" * (weight.dim() - 1)
    product = contract(func, (input, weight), (f"{stack}k", f"{n}k"), stack + n, exact="k", contiguous=True)
    if bias is None:
        return product
    _require_addable("linear", bias, product)
    with torch_private.torch_function_on():
        return torch.add(*in_one_dtype("linear", (product, bias)))


def _over_axes(func: Any, a: torch.Tensor, b: torch.Tensor, a_dims: Sequence[int], b_dims: Sequence[int]) -> Any:
    """Contract these axes in pairs. The other axes of `a`, then those of `b`, make the result."""
    op, labels = name_of(func), unnamed(a.dim() + b.dim())
    a_dims, b_dims = ([positive_dim(dim, t.dim(), op) for dim in dims] for t, dims in ((a, a_dims), (b, b_dims)))
    if not len(a_dims) == len(b_dims) == len(set(a_dims)) == len(set(b_dims)):
        raise ValueError(
            f"{op}: dims must name equally many axes of each operand, once each, not {a_dims} and {b_dims}"
        )
    left, right = labels[: a.dim()], list(labels[a.dim() :])
    for a_dim, b_dim in zip(a_dims, b_dims, strict=True):
        right[b_dim] = left[a_dim]
    summed = "".join(left[dim] for dim in a_dims)
    output = "".join(label for label in (*left, *right) if label not in summed)
    operands = promoted("tensordot", a, b)  # torch's `inner` calls that too
    exact = summed if op == "inner" else ""
    with autocast_off(a.device, is_autocast("tensordot", a.device)):
        return contract(func, operands, (left, "".join(right)), output, exact, contiguous=True)


@implements("inner", route=FUNCTION, takes=RAGGED_AXES)
def inner(func: Any, input: torch.Tensor, other: torch.Tensor) -> Any:
    dims = [-1] if input.dim() and other.dim() else []
    return _over_axes(func, input, other, dims, dims)


@implements("tensordot", route=FUNCTION, takes=RAGGED_AXES)
def tensordot(func: Any, a: torch.Tensor, b: torch.Tensor, dims: Any = 2, dims_other: Any = None) -> Any:
    """ATen takes the two lists of axes as two arguments."""
    if dims_other is not None:
        return _over_axes(func, a, b, dims, dims_other)
    if isinstance(dims, torch.Tensor):
        dims = dims.tolist() if dims.numel() > 1 else int(dims)
    if not isinstance(dims, int):
        return _over_axes(func, a, b, *dims)
    if dims < 0:
        raise ValueError(f"tensordot: dims must not be negative, but it is {dims}")
    return _over_axes(func, a, b, range(-dims, 0), range(dims))
