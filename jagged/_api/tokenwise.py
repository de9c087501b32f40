"""Run code that acts on each token alone, but cannot take a JaggedTensor, on all tokens as one long row."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from jagged._api.constructors import from_dense
from jagged._base import torch_private
from jagged._rules.generic.lengths import positions_in
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor import plans, rule_table, token_axis
from jagged._tensor.flattened import FlattenedTensor, as_plain, flattened_like
from jagged._tensor.tables import PerRow, Table
from jagged._tensor.tensor import JaggedTensor, wrap_result

T = TypeVar("T")

_MARK = "_is_tokenwise"
_HOLDERS = (JaggedTensor, FlattenedTensor)

# Those of libraries that need not be installed, by package and name. Each has the places of any arguments that go by
# position though they may be plain tensors.
_KNOWN_FUNCTIONS: dict[tuple[str, str], Sequence[int]] = {
    (package, name): (2, 3) if "Rope" in name else ()
    for package, names in {
        "bitsandbytes": "MatMul4Bit MatMul8bitFp MatMul8bitLt",
        "liger_kernel": """
            LigerCrossEntropyFunction LigerDyTFunction LigerFusedAddRMSNormFunction LigerFusedLinearCrossEntropyFunction
            LigerFusedMoEFunction LigerGELUMulFunction LigerLayerNormFunction LigerPolyNormFunction
            LigerReLUSquaredFunction LigerRMSNormFunction LigerRopeFunction LigerSiLUMulFunction
        """,
        "trl": "ChunkedLogProbFunction _ChunkedLogProbFunction _LogProbEntropyFunction",
    }.items()
    for name in names.split()
}
_KNOWN_OPS = ("bitsandbytes::gemm_4bit", "bitsandbytes::gemv_4bit")


def tokenwise(target: T) -> T:
    """Declare that `target` acts on each token alone, so that it can take JaggedTensors whatever its code does.

    It is then called once, with all rows end to end as a dense batch of one: `[B, j, C]` arrives as `[1, total, C]`.
    Results of that form become jagged again, and gradients flow. A call without JaggedTensors is left as it is.

    `target` is a module, a module's class, a `torch.autograd.Function` or a custom operator, which is declared in
    place and returned; or a function, of which the result is a wrapper. Nothing checks the claim, but
    `jagged.testing.assert_rowwise` can.

    >>> @tokenwise
    ... def through_numpy(x):
    ...     return torch.from_numpy(x.numpy() * 2)
    >>> through_numpy(jagged.from_rows([[1, 2], [3]])).tolist()
    [[2, 4], [6]]
    """
    given: Any = torch_private.operator_of(target)
    if isinstance(given, (torch_private.OpOverload, torch_private.OpOverloadPacket)):
        _declare_op(rule_table.name_of(given))
    elif isinstance(given, type) and issubclass(given, torch.autograd.Function):
        setattr(given, _MARK, True)
    elif isinstance(given, type) and issubclass(given, nn.Module):
        given.forward = _wrapped(given.forward)  # type: ignore[method-assign]
    elif isinstance(given, nn.Module):
        given.forward = _Forward(given, vars(given).get("forward"))
    elif callable(given) and not isinstance(given, type):
        return _wrapped(given)  # type: ignore[no-any-return]
    else:
        raise TypeError(f"tokenwise takes a module, a function, an autograd Function or an operator, not {target!r}")
    return target


def is_declared(forward: Any) -> bool:
    """Whether `forward` is itself what `tokenwise` made. A wrapper around that copies its attributes, but not this."""
    return type(forward) is _Forward or getattr(forward, _MARK, None) is forward


def _wrapped(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def on_tokens(*args: Any, **kwargs: Any) -> Any:
        return _call(function, args, kwargs)

    setattr(on_tokens, _MARK, on_tokens)
    return on_tokens


class _Forward:
    """The `forward` of one module. Unlike a closure, it follows the module into a copy or a pickle."""

    def __init__(self, module: nn.Module, own: Callable[..., Any] | None) -> None:
        self.module, self.own = module, own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or type(self.module).forward.__get__(self.module)  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self.__wrapped__, args, kwargs)


def _declare_op(name: str) -> None:
    if "::" not in name or name.startswith(("jagged::", "jagged_export::")):
        raise ValueError(f"tokenwise: {name} is not a custom operator; declare a function that calls it")
    if (name, FUNCTION) not in rule_table.table:
        implements(name, takes=ANY)(_call_op)  # dispatch too, where a quantized weight's own subclass sends the call
        token_axis.declare_tokenwise(name)
        plans.forget(name)


def _call_op(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call(op, args, kwargs)


def is_declared_function(function: type, args: Sequence[Any]) -> bool:
    """For a call of an autograd Function. A subclass of a declared one may do anything."""
    is_known = _MARK in vars(function) or _key_of(function) in _KNOWN_FUNCTIONS
    return is_known and any(isinstance(item, _HOLDERS) for item in args)


def _key_of(function: type) -> tuple[str, str]:
    return function.__module__.partition(".")[0], function.__name__


def apply_function(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    rows = next((x for x in args if isinstance(x, JaggedTensor)), None)
    places = () if rows is None else _KNOWN_FUNCTIONS.get(_key_of(function), ())
    args = [_by_position(x, rows) if place in places else x for place, x in enumerate(args)]
    return _call(function.apply, args, kwargs)


def _by_position(x: Any, rows: Any) -> torch.Tensor:
    if isinstance(x, (JaggedTensor, Table)):
        return x
    x = x.expand(rows._layout.rows, -1, -1)
    return x if isinstance(x, JaggedTensor) else from_dense(x, like=rows.positions())  # type: ignore[no-any-return]


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    leaves, form = torch_private.tree_flatten((args, kwargs))
    holders = [x for x in leaves if isinstance(x, _HOLDERS)]
    if not holders:
        return function(*args, **kwargs)
    owner = function.__self__ if inspect.ismethod(function) and isinstance(function.__self__, type) else function
    name = f"the token-wise {getattr(owner, '__qualname__', None) or getattr(owner, '__name__', type(owner).__name__)}"
    rows = [x for x in holders if isinstance(x, JaggedTensor)]
    for x in rows:
        if not x._layout.is_sequences:
            raise x._layout.refusal(name)
    for other in holders[1:]:
        holders[0]._layout.require_same_rows(other._layout, name)

    args, kwargs = torch_private.tree_unflatten([_joined(name, x, rows) for x in leaves], form)
    results, form = torch_private.tree_flatten(function(*args, **kwargs))
    split = functools.partial(_split, rows) if rows else functools.partial(flattened_like, holders[0])
    results = [split(x) if isinstance(x, torch.Tensor) else x for x in results]
    tensors = [x for x in results if isinstance(x, JaggedTensor) or (isinstance(x, torch.Tensor) and x.dim())]
    if rows and tensors and not any(isinstance(x, JaggedTensor) for x in tensors):
        given = rows[0]._layout.arrange(1, rows[0]._values.size(0), rows[0]._values.shape[1:])
        raise ValueError(
            f"{name} was given all tokens as {given} and returned {list(tensors[0].shape)}, which has no entry for "
            "each. If an argument has one for each row, pass it as c.expand_as(x); if the code goes by rows, call "
            "it in jagged.map_rows"
        )
    return torch_private.tree_unflatten(results, form)


def _joined(name: str, x: Any, rows: Sequence[JaggedTensor]) -> Any:
    if isinstance(x, JaggedTensor):
        return _moved(x.values().unsqueeze(0), STANDARD_AXES, x._layout.axes)
    if not (rows and isinstance(x, (Table, PerRow))):
        return as_plain(x)
    if isinstance(x, PerRow) or [x._axes[dim].real for dim in x._ragged_dims] != [rows[0]._layout.max_len]:
        raise ValueError(
            f"{name} has an argument that was made from a ragged size, but has no one entry for each position; make "
            "it jagged, as with t.expand(B, *t.shape), or call the code in jagged.map_rows"
        )
    offsets, total = rows[0]._offsets, rows[0]._values.size(0)
    with torch_private.without_torch_function():  # in the plain table, a batch axis has size 1
        positions = offsets_cache.cached(offsets, "positions", lambda: positions_in(offsets, total))
        return x.as_subclass(torch.Tensor).index_select(x._ragged_dims[0], positions)


def _moved(x: torch.Tensor, axes: tuple[int, ...], to: tuple[int, ...]) -> torch.Tensor:
    return x if axes == to else x.movedim(axes, to)


def _split(rows: Sequence[JaggedTensor], result: torch.Tensor) -> torch.Tensor:
    """Its tokens lie where those of an argument do: first of all, one of its own rank."""
    shape = result.shape
    for x in sorted(rows, key=lambda x: x._values.dim() + 1 != len(shape)):
        axes = x._layout.axes
        if max(axes) < len(shape) and [shape[axis] for axis in axes] == [1, x._values.size(0)]:
            values = _moved(result, axes, STANDARD_AXES).squeeze(0)
            if torch.compiler.is_compiling() or any(torch_private.share_storage(values, y._values) for y in rows):
                shared = x.with_values(values)
                return shared if values.dim() == x._values.dim() else _moved(shared, STANDARD_AXES, axes)
            return wrap_result(values, x._layout)  # which, unlike an alias, the caller may edit in place
    return result


@implements("data_ptr", route=FUNCTION, takes=ANY)
def _refuse_pointer(func: Any, x: JaggedTensor) -> int:
    """Torch would give a null pointer, on which a kernel faults."""
    raise rule_table.unsupported(
        func,
        way_out="If it is for a kernel that acts on each token alone, declare the code that launches it with "
        "jagged.tokenwise; otherwise pass x.values() and x.offsets().",
    )


for _name in _KNOWN_OPS:
    _declare_op(_name)
