"""Follow ragged sizes through a module that `torch.export` runs, and refuse a call that does not hold at the bounds."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base import export_private, torch_private
from jagged._base.dynamo_private import hint_of
from jagged._compile.at_bounds import NoExample, labels_of, ragged_sizes
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._structure.ambiguity import origin_of, set_origin
from jagged._tensor import rule_table, watch
from jagged._tensor.sizes import PLAIN_BOUND, RaggedSize, leaves_of, replaced
from jagged._tensor.tensor import JaggedTensor


class _Size(torch.SymInt):
    """The size that export records, `plain`, with the one that eager code has."""

    def __init__(self, plain: Any, eager: RaggedSize, like: Any) -> None:
        super().__init__(export_private.node_of(plain, like))
        self.plain, self.eager = plain, eager

    def __hash__(self) -> int:
        return hash(self.eager)

    def __float__(self) -> float:
        return float(self.eager)


def _refusal(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"torch.export cannot record {name} with the size of a ragged axis, which it needs for each row; compute with "
        f"x.lengths(), x.positions() or x.mean(1), or count from the end, as in x[:, :-2]. {PLAIN_BOUND}"
    )


def _plain(item: Any) -> Any:
    return item.plain if type(item) is _Size else item


def _eager(item: Any) -> Any:
    return item.eager if type(item) is _Size else hint_of(item)


def _arithmetic(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def run(size: _Size, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        operands = (*others, size) if is_reflected else (size, *others)
        plain, eager = function(*map(_plain, operands)), function(*map(_eager, operands))
        if not isinstance(eager, int):
            raise _refusal("a fraction")
        return _Size(plain, eager, size) if type(eager) is RaggedSize else plain

    return run


for _name in "add sub mul floordiv truediv mod pow".split():
    setattr(_Size, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(_Size, f"__r{_name}__", _arithmetic(getattr(operator, _name), is_reflected=True))
for _name in "neg abs eq ne lt le gt ge".split():
    setattr(_Size, f"__{_name}__", _arithmetic(getattr(operator, _name)))


@implements(rule_table.EXPORTED_SIZES, route=FUNCTION, takes=ANY)
def mark(x: JaggedTensor, sizes: list[Any]) -> None:
    export_private.around_calls(_watched)
    for dim, size in ragged_sizes(x).items():
        sizes[dim] = _Size(sizes[dim], size, x._values)


def _watched(record: Callable[..., Any], func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    leaves, name = leaves_of((*args, *kwargs.values())), rule_table.name_of(func)
    labels = {id(x): origin_of(x) or {} for x in leaves if isinstance(x, torch.Tensor)}
    tables = {key: axes for key, axes in labels.items() if RaggedSize in map(type, axes.values())}
    if not tables and _Size not in map(type, leaves):
        return record(args, kwargs)

    def changed(change: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
        return replaced(tuple(args), change), {key: replaced(item, change) for key, item in kwargs.items()}

    def judged(result: Any) -> Any:
        try:
            with torch_private.without_torch_function():
                return labels_of(func, *changed(_eager), tables, result)
        except NoExample:
            return None
        except Exception as error:
            raise _refusal(name) from error

    if not torch_private.is_torch_function_on() or watch.is_on_bounds(sys._getframe(2)):
        return record(*changed(_plain))
    if name in ("size", "shape.__get__", "numel"):
        return _sizes_of_table(func, args, kwargs, tables[id(args[0])])
    judged(None)  # before the call, which might fail at the bounds
    result = record(*changed(_plain))
    if (torch.is_tensor(result) or isinstance(result, tuple)) and (found := judged(result)):
        for x, axes in zip(result, found, strict=True) if type(found) is tuple else [(result, found)]:
            set_origin(x, axes or None)  # type: ignore[arg-type]
    return result


def _sizes_of_table(func: Any, args: Sequence[Any], kwargs: dict[str, Any], axes: dict[int, RaggedSize]) -> Any:
    table, *dims = *args, *kwargs.values()
    if func is torch.Tensor.numel:
        raise _refusal("numel")
    sizes: list[Any] = [_Size(size, axes[dim], table) if dim in axes else size for dim, size in enumerate(table.shape)]
    return sizes[dims[0]] if dims else torch.Size(sizes)
