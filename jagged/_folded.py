"""`x.view(-1, C)`: the real values as a dense tensor that can be viewed as rows again.

A plain tensor would do until a model views it as `[B, T, -1]`, as many do around a matrix product. That would
fail, or worse succeed when the sizes happen to divide. So results that keep one entry for each value remember
the rows. In every other respect, shape included, a FoldedTensor is its values, so torch's derivatives are right.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from jagged import _compiler, _graph_inputs, _layout, _offsets, _routing, _torch
from jagged._bridge import any_recorded, borrow
from jagged._function import Function
from jagged._layout import Layout
from jagged._tensor import JaggedTensor
from jagged._wrapper import Wrapper

_RESHAPES = frozenset({"view", "reshape", "unflatten"})
_LOSSES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div", "nll_loss_nd")  # how their names end
# These reach for memory without passing through dispatch, and refuse a subclass.
_NEED_MEMORY = frozenset(
    "tolist numpy data_ptr __array__ __dlpack__ __reduce_ex__ __deepcopy__ __repr__ __format__".split()
)


class FoldedTensor(Wrapper):
    """Values `[total, *F]` that came from the rows of `_layout`."""

    @functools.cached_property
    def _blank(self) -> torch.Tensor:
        return _blank_of(self._layout)

    def _varying_sizes(self) -> list[tuple[torch.Tensor, Sequence[int]]]:
        return [(self, [0]), (self._values, [0]), (self._blank, [0])]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_values", "_offsets", "_blank"], self._layout.axes

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], form: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> "FoldedTensor":
        offsets, blank = _layout.with_visible_edits(inner["_offsets"]), inner["_blank"]
        layout = Layout(offsets, offsets.size(0) - 1, blank.size(0), form)
        flat = FoldedTensor._around(inner["_values"], layout, shape, strides)
        flat._blank = blank
        return flat._at_graph_edge()

    def _gradient_form(self) -> Callable[[Any], torch.Tensor]:
        layout = self._layout
        zeros = functools.partial(torch.zeros, self.shape, dtype=self.dtype, device=self.device)
        return lambda grad: _around(zeros() if grad is None else Wrapper._plain(grad), layout)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = _routing.name_of(func), kwargs or {}
        if name.endswith(_LOSSES):
            _require_same_rows(name, (*args, *kwargs.values()))
            if func is torch.nn.functional.l1_loss:
                kwargs = {"weight": _torch.l1_loss_weight(), **kwargs}
        if name == "data.__set__" and isinstance(args[0], FoldedTensor):
            raise NotImplementedError("`.data` cannot replace folded values; use copy_(), or assign the tensor itself")
        jagged = [kind for kind in types if issubclass(kind, JaggedTensor)]
        if jagged and func in (torch.autograd.grad, torch.autograd.backward):  # unfolding would hide their `inputs`
            return jagged[0].__torch_function__(func, jagged, args, kwargs)
        if jagged or name in _NEED_MEMORY:
            args, kwargs = _torch.tree_map_only(FoldedTensor, _Unfold.apply, (args, kwargs))
            return func(*args, **kwargs)
        if func is torch.Tensor.backward:  # with `__torch_function__` on, which a checkpoint's recomputation needs
            return torch.autograd.backward(_Unfold.apply(args[0]), _plain_gradient(kwargs.pop("gradient")), **kwargs)
        with _torch.no_torch_function():
            if name in _RESHAPES and (features := _unfolded_features(name, *args, *kwargs.values())) is not None:
                return borrow(args[0].reshape(args[0].size(0), *features), args[0]._layout)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        leaves = _torch.tree_leaves((args, kwargs))
        source = next(leaf for leaf in leaves if isinstance(leaf, FoldedTensor))
        total, name = source._values.size(0), _routing.name_of(func)
        if torch.Tag.inplace_view in func.tags and name != "detach_":
            raise NotImplementedError(f"{name} cannot reshape folded values in place; use the out-of-place operator")
        if _torch.is_traced(source._values) and _torch.edits_operands(func) and isinstance(args[0], FoldedTensor):
            with _torch.no_torch_function():
                if any_recorded(*leaves):
                    _graph_inputs.require_editable(args[0]._values)
        # Gradients stay plain, but a checkpoint's recomputation must go as the first pass did.
        remembers = torch.is_grad_enabled() or not _torch.in_backward() or name == "alias"

        def rewrap(out: torch.Tensor) -> torch.Tensor:
            same = next((leaf for leaf in leaves if isinstance(leaf, Wrapper) and leaf._values is out), None)
            if same is not None:
                return same
            per_value = not isinstance(out, Wrapper) and out.dim() > 0 and statically_known_true(out.size(0) == total)
            if per_value and remembers:
                return _around(out, source._layout)
            # Torch is about to make this a view of the wrapper, so it must not be one of the values already.
            return out.data if func.is_view and not isinstance(out, Wrapper) else out

        def run() -> Any:
            plain_args, plain_kwargs = _torch.tree_map_only(FoldedTensor, Wrapper._plain, (args, kwargs or {}))
            result = func(*plain_args, **plain_kwargs)
            if kwargs:  # where ATen's operators take their `out` tensors
                _require_same_shapes(name, kwargs.values())
            return _torch.tree_map_only(torch.Tensor, rewrap, result)

        # Torch makes a view share its base's version counter, which an inference tensor cannot.
        with _offsets.counting_edits(func.is_view and not source.is_inference()):
            return _torch.below_autograd(run)


def _require_same_rows(name: str, operands: Sequence[Any]) -> None:
    """A loss pairs values by position, which would go unnoticed between other rows of the same total."""
    folded = [operand for operand in operands if isinstance(operand, FoldedTensor)]
    with _torch.no_torch_function():
        for other in folded[1:]:
            folded[0]._layout.require_same_rows(other._layout, name)
            _compiler.assume_equal(folded[0]._values.size(0), other._values.size(0))


def _require_same_shapes(name: str, outs: Iterable[Any]) -> None:
    """Torch resizes an `out` that does not fit, but only the values, which the wrapper would then misdescribe."""
    resized = [out for out in outs if isinstance(out, FoldedTensor) and out._values.shape != out.shape]
    if resized:
        needed = list(resized[0]._values.shape)
        for out in resized:
            out._values.as_strided_(out.shape, out.stride())
        raise ValueError(
            f"{name}: the result, {needed}, does not fit `out`, {list(resized[0].shape)}, "
            "and folded values cannot be resized; call it without `out`"
        )


def _blank_of(layout: Layout) -> torch.Tensor:
    """`[max_len, 0]`: a compiled graph can take the bound as symbolic only if it is a tensor's size."""
    return layout.offsets.new_empty((layout.max_len, 0))


def _around(values: torch.Tensor, layout: Layout) -> FoldedTensor:
    if type(values) is not torch.Tensor:
        flat = FoldedTensor._around(values, layout, values.shape, values.stride())
        flat._blank = _blank_of(layout)  # now, as a compiler may ask when it is no longer tracing
        return flat
    # Unlike a wrapper, this shares the version counter of the values, and so of the JaggedTensor's.
    flat = _torch.sharing_versions(FoldedTensor, values)
    flat._values, flat._layout = values, layout
    return flat


def _unfolded_features(name: str, flat: FoldedTensor, *arguments: Any) -> list[int] | None:
    """The feature sizes if this reshape splits the first axis into the batch and ragged axes again."""
    shape = list(arguments[-1]) if isinstance(arguments[-1], (list, tuple)) else list(arguments)
    if name == "unflatten":
        if arguments[0] not in (0, -flat.dim()):
            return None
        shape += flat.shape[1:]
    layout, width = flat._layout, math.prod(flat.shape[1:])
    leading = layout.arrange(layout.rows, layout.max_len, ())
    if len(shape) < 2 or not all(size in (-1, expected) for size, expected in zip(shape, leading, strict=False)):
        return None
    # With -1 in front, a shape that is no longer than the tensor's is an ordinary reshape of the values.
    splits = len(shape) > flat.dim() or -1 not in shape[:2]
    return _layout.resolve_sizes(shape[2:], width) if splits else None


def fold(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    """`values`, a view of a JaggedTensor's whose first two axes are its structural ones."""
    return _Fold.apply(values, layout)


def _plain_gradient(grad: Any) -> Any:
    return _Unfold.apply(grad) if isinstance(grad, FoldedTensor) else grad


class _Fold(Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, layout: Layout) -> torch.Tensor:
        # torch refuses to edit a view that was made inside a Function, as the JaggedTensor would not learn of it.
        return torch.ops.aten.alias.default(_around(values.detach(), layout))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _plain_gradient(grad), None


class _Unfold(Function):
    @staticmethod
    def forward(ctx: Any, flat: FoldedTensor) -> torch.Tensor:
        return flat._values.view_as(flat._values)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad
