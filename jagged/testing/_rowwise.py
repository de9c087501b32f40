"""`assert_rowwise`: run code on a batch and on each row alone, and say where they part."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from jagged._base import dynamo_private, torch_private
from jagged._structure.ambiguity import origin_of
from jagged._tensor.flattened import FlattenedTensor
from jagged._tensor.tables import PerRow, Table
from jagged._tensor.tensor import JaggedTensor

Calls = list[tuple[nn.Module, list[torch.Tensor]]]  # in the order in which they returned

# Relative to the largest entry, since a whole model's sums run in another order on a batch.
# Many float64 models round to float32 within.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_CAUSES = (
    "Look there for a comparison or a range() of a ragged size, a float on its left as in 1.0 / T, or anything that "
    "mixes rows or draws random numbers, as batch norm and dropout do in training."
)


def assert_rowwise(
    fn: Callable[..., Any],
    /,
    *args: Any,
    per_row: Sequence[torch.Tensor] = (),
    tolerance: float | None = None,
    **kwargs: Any,
) -> None:
    """Raise `AssertionError` unless `fn(*args, **kwargs)` gives each row what it gives that row alone.

    It compares the outputs, and the gradients of the inputs and of all modules that run, and names the first module
    that differs. A dense argument goes whole to each row, unless it is listed in `per_row`; then its axis 0 is the
    batch. `tolerance` is relative to a tensor's largest entry, and by default follows its dtype. A 0-D output,
    such as a loss, belongs to no row and is left out.

    >>> x = jagged.from_rows([[1.0, 2.0, 3.0], [4.0]])
    >>> assert_rowwise(lambda x: x / x.size(1), x)
    >>> assert_rowwise(lambda x: x * 2 if x.size(1) > 1 else x, x)
    Traceback (most recent call last):
    AssertionError: row 1 differs from that row alone in output 0 ...
    """
    leaves, structure = torch_private.tree_flatten((args, kwargs))
    batched = {id(x): x for x in leaves if isinstance(x, JaggedTensor) or any(x is own for own in per_row)}
    rows = _rows_of(list(batched.values()), per_row)
    batched = {key: x.detach().requires_grad_(x.is_floating_point()) for key, x in batched.items()}

    def given(row: int | None) -> dict[int, Any]:
        return batched if row is None else {key: _row_of(x, row, rows) for key, x in batched.items()}

    def run(row: int | None) -> tuple[list[torch.Tensor], Calls]:
        copies = {key: x.clone() for key, x in given(row).items()}
        args, kwargs = torch_private.tree_unflatten([copies.get(id(x), x) for x in leaves], structure)
        with _recording() as calls:
            return [x for x in _tensors_in(fn(*args, **kwargs)) if x.dim()], calls

    outputs, calls = run(None)
    if not outputs:
        raise ValueError("assert_rowwise: fn returned no tensor with a batch axis; for a loss, pass reduction='none'")
    names, pairs = _names(fn, calls), []
    for row in range(rows):
        try:
            alone, own_calls = run(row)
        except Exception:
            if all(x.numel() for x in given(row).values()):
                raise
            continue  # an empty row, which dense code need not take
        if len(alone) != len(outputs):
            raise AssertionError(f"fn returns {len(outputs)} tensors for the batch, but {len(alone)} for row {row}")
        for place, (output, expected) in enumerate(zip(outputs, alone, strict=True)):
            if (found := _row_of(output, row, rows, expected.shape)) is None:
                raise ValueError(
                    f"assert_rowwise: output {place}, {list(output.shape)}, has no part that stands for a row, whose "
                    f"own is {list(expected.shape)}; give it one batch axis, as in view(B, T, -1)"
                )
            if (how := _difference(found, expected, tolerance)) is not None:
                module = _first_to_differ(calls, own_calls, row, rows, tolerance)
                where = "" if module is None else f" The first module to differ is {names[module]}."
                raise AssertionError(
                    f"row {row} differs from that row alone in output {place} ({how}).{where} {_CAUSES}"
                )
            pairs.append((found, expected))

    sources: dict[int, tuple[str, torch.Tensor]] = {}  # in the order in which a backward pass reaches them
    for module in *(module for module, _ in calls[::-1]), *names:
        for key, x in module.named_parameters(recurse=False):
            sources.setdefault(id(x), (f"the parameter {key} of {names[module]}", x))
    for place, x in enumerate(leaves):
        if isinstance(x, torch.Tensor):
            sources.setdefault(id(x), (f"input {place}", batched.get(id(x), x)))
    _compare_gradients([(name, x) for name, x in sources.values() if x.requires_grad], pairs, tolerance)


def _rows_of(batched: Sequence[torch.Tensor], per_row: Sequence[torch.Tensor]) -> int:
    layouts = [x._layout for x in batched if isinstance(x, JaggedTensor)]
    if not layouts:
        raise ValueError("assert_rowwise: no argument is a JaggedTensor, or a tuple, list or dict that holds one")
    for layout in layouts:
        if layout.groups or layout.merged or layout.is_nested:
            raise layout.refusal("assert_rowwise")
    if len({layout.rows for layout in layouts} | {len(x) for x in per_row}) > 1:
        raise ValueError("assert_rowwise: the JaggedTensors, and the tensors in per_row, need the same number of rows")
    return layouts[0].rows


def _tensors_in(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


@contextlib.contextmanager
def _recording() -> Iterator[Calls]:
    calls: Calls = []

    def note(module: nn.Module, inputs: Any, result: Any) -> None:
        if not torch.compiler.is_compiling():
            calls.append((module, [x.detach().clone() for x in _tensors_in(result)]))

    dynamo_private.run_eagerly(note)
    with nn.modules.module.register_module_forward_hook(note):
        yield calls


def _names(fn: Any, calls: Calls) -> dict[nn.Module, str]:
    """By their paths from the outermost modules, which return last."""
    names: dict[nn.Module, str] = {}
    for outer in [*[fn] * isinstance(fn, nn.Module), *(module for module, _ in calls[::-1])]:
        if outer not in names:
            for path, module in outer.named_modules():
                names.setdefault(module, f"{path} ({type(module).__name__})" if path else type(module).__name__)
    return names


def _row_of(x: torch.Tensor, row: int, rows: int, shape: Sequence[int] | None = None) -> torch.Tensor | None:
    """As a batch of one, which has `shape` if all is well. None if `x` has no such part."""
    if isinstance(x, JaggedTensor):
        layout = x._layout
        is_plain = layout.rows == rows and not (layout.groups or layout.merged or layout.is_nested)
        return x.select(layout.axes[0], row).unsqueeze(layout.axes[0]) if is_plain else None
    if shape is None:
        return x[row : row + 1]
    if isinstance(x, FlattenedTensor) or x.dim() != len(shape):
        return None
    if isinstance(x, PerRow):
        x = x._versions[x._choices[row]]
    elif isinstance(x, Table):
        labels, x = {dim: x._axes[dim] for dim in x._ragged_dims}, x._dense
        for dim, size in labels.items():
            x = x.narrow(dim, 0, int(size.formula.on_host()[row]))
    fits = [dim for dim, size in enumerate(shape) if x.size(dim) == size * rows and x.size(dim) != size]
    if dims := [dim for dim in origin_of(x) or () if dim in fits] or fits:
        return x.narrow(dims[0], row * shape[dims[0]], shape[dims[0]])
    return x


def _difference(found: torch.Tensor, expected: torch.Tensor, tolerance: float | None, least: float = 0) -> str | None:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"{found.dtype} {list(found.shape)} against {expected.dtype} {list(expected.shape)}"
    found, expected = found.detach(), expected.detach()
    if not (found.is_floating_point() or found.is_complex()):
        return None if torch.equal(found, expected) else f"{int((found != expected).sum())} of {found.numel()} entries"
    tolerance = _TOLERANCES.get(found.real.dtype, 0.0) if tolerance is None else tolerance
    largest = max(_largest(expected), least)
    wrong = ~torch.isclose(found, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
    return (
        f"by up to {float((found - expected)[wrong].abs().max()):.3g}, in entries up to {largest:.3g}"
        if wrong.any()
        else None
    )


def _first_to_differ(calls: Calls, own_calls: Calls, row: int, rows: int, tolerance: float | None) -> nn.Module | None:
    """Calls pair up only for a module that runs as often on the row as on the batch."""
    counts, alone = collections.Counter(module for module, _ in calls), collections.defaultdict(list)
    for module, results in own_calls:
        alone[module].append(results)
    remaining = {module: iter(results) for module, results in alone.items() if len(results) == counts[module]}
    for module, results in calls:
        for x, expected in zip(results, next(remaining[module]), strict=False) if module in remaining else ():
            has_batch = x.shape == (rows, *expected.shape[1:])
            has_rows = has_batch or isinstance(x, (JaggedTensor, Table, PerRow))
            found = _row_of(x, row, rows, expected.shape) if has_rows else None
            if found is not None and _difference(found, expected, tolerance) is not None:
                return module
    return None


def _compare_gradients(
    sources: Sequence[tuple[str, torch.Tensor]], pairs: Sequence[Sequence[torch.Tensor]], tolerance: float | None
) -> None:
    """Of one weighted sum of the first results of all pairs, and of the second."""
    if not (sources and pairs):
        return
    tensors = [x for _, x in sources]
    found, expected = (_gradients(side, tensors) for side in zip(*pairs, strict=True))
    # A gradient that cancels to 0, as that of a key's bias does, is only as exact as the others are large.
    least = max(map(_largest, expected)) / 100
    for (name, _), own, wanted in zip(sources, found, expected, strict=True):
        if (how := _difference(own, wanted, tolerance, least)) is not None:
            raise AssertionError(
                f"the outputs agree with each row alone, but not the gradient of {name} ({how}). {_CAUSES}"
            )


def _gradients(results: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    weights = [torch.rand(x.shape, generator=generator, device="cpu").to(x.device) for x in results]
    terms = [(x * weight).real.sum() for x, weight in zip(results, weights, strict=True) if x.requires_grad]
    found = torch.autograd.grad(terms, tensors, materialize_grads=True) if terms else map(torch.zeros_like, tensors)
    return [x.values() if isinstance(x, JaggedTensor) else x for x in found]


def _largest(x: torch.Tensor) -> float:
    return float(x.abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0.0
