"""The sizes that a user's code reads from a JaggedTensor, and Python's arithmetic on them.

| Type          | Such as               | To Python          | To torch                   |
| ------------- | --------------------- | ------------------ | -------------------------- |
| `RaggedSize`  | `T`, `T - 1`          | What the bound gives | Each row's own integer   |
| `RaggedFloat` | `1 / T`, `T ** -0.5`  | No one number      | Each row's own number      |
| `BatchSize`   | `B`, `B * H`          | Itself             | Itself, as the batch axis  |
| `ValueCount`  | `B * T`, `x.numel()`  | The real count     | Itself, as flattened rows  |
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch

from jagged._base import torch_private
from jagged._structure import offsets_cache
from jagged._structure.formula import Formula, Length, Operation, at_least, at_most, formula_of
from jagged._structure.size import Bound
from jagged._tensor import rule_table, watch

PLAIN_BOUND = "For the plain bound, use x.max_len or int(T)."
_LINEAR = (operator.add, operator.sub, operator.mul, operator.floordiv)
_OPERATORS = "add sub mul floordiv truediv mod pow lshift rshift and or xor".split()
_COMPARISONS = "eq ne lt le gt ge".split()


class _ForEachRow:
    """A number with a value for each row. `value` is the one at the bounds."""

    formula: Formula
    value: Any
    made_in: watch.Pass | None
    _lease: watch.Lease | None

    def __float__(self) -> NoReturn:
        raise TypeError(
            "a size of a ragged axis has a value for each row, so it cannot become one float; compute with operators, "
            f"as in T ** 0.5, or call this code in jagged.map_rows(fn, x). {PLAIN_BOUND}"
        )

    def __hash__(self) -> NoReturn:
        raise TypeError(
            f"a size of a ragged axis is unhashable, since a cache would hand it to another batch. {PLAIN_BOUND}"
        )

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy would go by the bound. Its scalars count as Python's."""
        name = {"subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv"}
        name |= {"remainder": "mod", "power": "pow", "less": "lt", "less_equal": "le", "greater": "gt"}
        name |= {"greater_equal": "ge", "equal": "eq", "not_equal": "ne", "add": "add"}
        if ufunc.__name__ not in name or method != "__call__" or any(getattr(x, "ndim", 0) for x in inputs):
            raise TypeError(f"NumPy cannot compute with a size of a ragged axis for each row; use torch. {PLAIN_BOUND}")
        function = getattr(operator, name[ufunc.__name__])
        operands = [x.item() if hasattr(x, "item") else x for x in inputs]
        return function(*operands) if function.__name__ in _COMPARISONS else _arithmetic(function, *operands)

    def leased(self, lease: watch.Lease | None) -> Any:
        """A table keeps its sizes without a lease, as it needs no mode."""
        return self if lease is self._lease else _number(self.value, self.formula, self.made_in, lease)

    def for_keeping(self) -> Any:
        """For state that outlives a call of the model. It needs a lease again before it is used."""
        return _number(self.value, self.formula, None, None)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return _computed(abs(self.value), torch.abs, [self])

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other  # type: ignore[operator]

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


class RaggedSize(_ForEachRow, int):  # type: ignore[misc]
    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __bool__(self) -> bool:
        """A remainder is not largest at the bound. So that `if pad > 0` holds for all rows, it is 0 only if it is in
        each. Asking that reads the lengths the first time.
        """
        if self.value or self.formula.is_linear or self.formula.grows():
            return bool(self.value)
        if torch_private.is_recording():  # which repeats the read before each replay
            return bool((self.formula.on_device(next(self.formula.lengths()).offsets.device, torch.float64) > 0).any())
        is_readable = all(offsets_cache.is_readable(length.axis.offsets) for length in self.formula.lengths())
        return is_readable and bool((self.formula.on_host() > 0).any())

    def __invert__(self) -> Any:
        return -self - 1

    def __round__(self, digits: Any = None) -> Any:
        return self if not digits or digits > 0 else round(self / 10**-digits) * 10**-digits

    __ceil__ = __floor__ = __trunc__ = _ForEachRow.__pos__

    def bit_length(self) -> Any:
        return _computed(self.value.bit_length(), _bit_length, [self])

    def at_most(self, limit: int) -> "RaggedSize":
        return _computed(min(self.value, limit), at_most, [self, limit])  # type: ignore[no-any-return]

    def at_least(self, limit: int) -> "RaggedSize":
        return _computed(max(self.value, limit), at_least, [self, limit])  # type: ignore[no-any-return]


def _bit_length(values: torch.Tensor) -> torch.Tensor:
    return (values.abs()[..., None] >> torch.arange(63, device=values.device)).count_nonzero(-1)


class RaggedFloat(_ForEachRow):
    """No subclass of `float`, whose value C code would take without asking."""

    __int__ = _ForEachRow.__float__

    def __repr__(self) -> str:
        return f"<a number for each row, {self.value} at the bound>"

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def __reduce__(self) -> NoReturn:
        self.__float__()

    def __bool__(self) -> bool:
        return bool(self.value)

    def is_integer(self) -> bool:
        """In every row, since code that asks goes on to round up if it is not. Reads the lengths the first time."""
        return not self.formula.on_host().frac().any()

    def __ceil__(self) -> Any:
        return _computed(math.ceil(self.value), torch.ceil, [self])

    def __floor__(self) -> Any:
        return _computed(math.floor(self.value), torch.floor, [self])

    def __trunc__(self) -> Any:
        return _computed(math.trunc(self.value), torch.trunc, [self])

    def __round__(self, digits: Any = None) -> Any:
        if digits is None:
            return _computed(round(self.value), torch.round, [self])
        return round(self * 10**digits) / 10**digits  # type: ignore[operator]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return resolve(func, args, kwargs)


class BatchSize(int):
    """`factor` times the number of rows. It tells `zeros(B, T)` from `zeros(H, T)` when B equals H."""

    factor: int

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, _ForEachRow):
            return other * self  # type: ignore[operator]
        return (
            batch_size(int(self) * other, self.factor * other)
            if type(other) is int and other > 0
            else int(self) * other
        )

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, _ForEachRow):
            return NotImplemented
        is_whole = type(other) is int and other > 0 and self.factor % other == 0
        return batch_size(int(self) // other, self.factor // other) if is_whole else int(self) // other


class ValueCount(int):
    """The sum of `size` over all rows."""

    size: RaggedSize
    padded: int  # what it is at the bounds

    __hash__ = _ForEachRow.__hash__  # type: ignore[assignment]  # as dividing it by B gives T

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __mul__(self, other: Any) -> Any:
        if type(other) is RaggedSize and (inner := other.formula.length) is not None and inner.axis.parent is not None:
            count = value_count(other * (int(self) // max(inner.rows, 1)))  # `B * J * K` of rows of rows
        elif type(other) in (int, RaggedSize):
            count = value_count(self.size * other)
        else:
            return int(self) * other
        if type(count) is ValueCount:
            count.padded = self.padded * int(other)
        return count

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> Any:
        if type(other) is BatchSize and other == other.factor * self.size.formula.rows:
            return self.size // other.factor
        if type(other) is RaggedSize and type(factor := self.size // other) is int:
            return batch_size(factor * other.formula.rows, factor)
        if type(other) is int and self.size.formula.over(other) is not None:
            return value_count(self.size // other)
        return self._divided(operator.floordiv, other)

    def __truediv__(self, other: Any) -> Any:
        if type(other) is BatchSize and other == other.factor * self.size.formula.rows:
            return self.size / other.factor
        return self._divided(operator.truediv, other)

    def __mod__(self, other: Any) -> Any:
        if type(other) is BatchSize and other == other.factor * self.size.formula.rows:
            return self.size % other.factor
        if type(other) is RaggedSize and type(self.size // other) is int:
            return 0
        return NotImplemented if isinstance(other, _ForEachRow) else int(self) % other

    def _divided(self, divide: Callable[..., Any], other: Any) -> Any:
        if type(other) is RaggedSize:
            return divide(self.size, other) * other.formula.rows
        if type(other) is BatchSize and any(length.above is not None for length in self.size.formula.lengths()):
            raise ValueError("B * J * K of rows of rows cannot be divided into rows; write x.numel() // B")
        return divide(int(self), other)


class ForResolving:
    """A base of the tensors that were made from such sizes."""


KINDS = frozenset({RaggedSize, RaggedFloat, BatchSize, ValueCount})
_SEQUENCES = frozenset({tuple, list, torch.Size})


def leaves_of(items: Iterable[Any]) -> list[Any]:
    """Arguments, with the items of their lists and slices in the place of those."""
    leaves: list[Any] = []
    for item in items:
        if (kind := type(item)) in _SEQUENCES:
            leaves += leaves_of(item)
        elif kind is slice:
            leaves += item.start, item.stop, item.step
        else:
            leaves.append(item)
    return leaves


def replaced(item: Any, change: Callable[[Any], Any]) -> Any:
    """An argument with each of its leaves changed."""
    if (kind := type(item)) in _SEQUENCES:
        return (list if kind is list else tuple)([replaced(each, change) for each in item])
    return slice(change(item.start), change(item.stop), change(item.step)) if kind is slice else change(item)


def is_in_call(types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    for kind in types:
        if issubclass(kind, ForResolving):
            return True
    return not KINDS.isdisjoint(map(type, leaves_of((*args, *kwargs.values()))))


def resolve(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    """Carry out a call that has such a size, or a tensor that was made from one."""
    with torch_private.no_torch_function():
        return rule_table.stand_in(rule_table.SIZED)(func, args, kwargs or {})


def batch_size(value: int, factor: int = 1) -> BatchSize:
    size = BatchSize(value)
    size.factor = factor
    return size


def value_count(size: Any) -> int:
    if type(size) is not RaggedSize:
        return size  # type: ignore[no-any-return]  # a product with 0
    count = ValueCount(size.formula.total())
    count.size, count.padded = size, size.value * size.formula.rows
    return count


def _number(value: Any, formula: Formula, made_in: watch.Pass | None, lease: watch.Lease | None) -> Any:
    if not formula.terms:
        return formula.constant
    number: Any = RaggedSize(value) if isinstance(value, int) else RaggedFloat()
    number.value, number.formula, number.made_in, number._lease = value, formula, made_in, lease
    return number


def _computed(value: Any, how: Callable[..., Any] | Formula, operands: Sequence[Any]) -> Any:
    sizes = [operand for operand in operands if isinstance(operand, _ForEachRow)]
    if not isinstance(how, Formula):
        parts = tuple(operand.formula if isinstance(operand, _ForEachRow) else operand for operand in operands)
        how = formula_of(Operation(how, parts, not isinstance(value, int)))
    made_in = next((size.made_in for size in sizes if size.made_in and size.made_in.is_over), sizes[0].made_in)
    lease = sizes[0]._lease or sizes[-1]._lease
    if lease is not None:
        watch.enter_once()
    return _number(value, how, made_in, lease)


def _linear(function: Callable[..., Any], left: Any, right: Any) -> Formula | None:
    """The formula of integer arithmetic, where that is linear."""
    size, other = (left, right) if type(left) is RaggedSize else (right, left)
    theirs = other.formula if type(other) is RaggedSize else int(other)
    if function is operator.add:
        return size.formula.plus(theirs)  # type: ignore[no-any-return]
    if function is operator.sub:
        return size.formula.times(-1).plus(theirs).times(-1 if size is left else 1)  # type: ignore[no-any-return]
    if type(other) is not RaggedSize:
        if function is operator.mul:
            return size.formula.times(int(other))  # type: ignore[no-any-return]
        return size.formula.over(theirs) if size is left else None  # type: ignore[no-any-return]
    if function is operator.floordiv and right and right.formula.times(left.value // right.value) == left.formula:
        return Formula((), left.value // right.value)
    return None


def _leaves_int64(function: Callable[..., Any], value: int, right: Any) -> bool:
    """Whether some row may need a float, as in `2 ** (T - 3)`, although the bound gives an integer."""
    if function is operator.pow and type(right) is RaggedSize:
        formula = right.formula
        return not formula.grows() or formula.constant < 0 or abs(value) >= 2**63
    return abs(value) >= 2**63


def _arithmetic(function: Callable[..., Any], left: Any, right: Any) -> Any:
    if not (isinstance(left, (int, float, RaggedFloat)) and isinstance(right, (int, float, RaggedFloat))):
        return NotImplemented
    for size, other in (left, right), (right, left):
        if function is operator.mul and type(size) is RaggedSize:
            if type(other) is BatchSize and other == other.factor * size.formula.rows:
                return value_count(size * other.factor)
            if type(other) is ValueCount:
                return other * size
    left, right = (int(x) if type(x) in (BatchSize, ValueCount, Bound, bool) else x for x in (left, right))
    value = function(*(x.value if isinstance(x, _ForEachRow) else x for x in (left, right)))
    if type(value) is int and _leaves_int64(function, value, right):
        value = float(value)
    formula = _linear(function, left, right) if function in _LINEAR and type(value) is int else None
    if function is operator.mul and not isinstance(left, _ForEachRow):  # `grows` looks at the first
        left, right = right, left
    return _computed(value, formula or function, [left, right])


def _define(name: str) -> None:
    function = getattr(operator, f"__{name}__")
    setattr(_ForEachRow, f"__{name}__", lambda self, other: _arithmetic(function, self, other))
    setattr(_ForEachRow, f"__r{name}__", lambda self, other: _arithmetic(function, other, self))
    plain = getattr(int, f"__{name}__")

    def yielding(self: int, other: Any) -> Any:
        """`int` would take T for its bound, as T is no subclass of the type on the left."""
        return NotImplemented if type(other) is RaggedSize else plain(self, other)

    for kind in BatchSize, ValueCount:
        if f"__{name}__" not in vars(kind):
            setattr(kind, f"__{name}__", yielding)


def _define_comparison(name: str) -> None:
    def compare(self: RaggedFloat, other: Any) -> Any:
        other = other.value if isinstance(other, _ForEachRow) else other
        return getattr(operator, name)(self.value, other) if isinstance(other, (int, float)) else NotImplemented

    setattr(RaggedFloat, f"__{name}__", compare)


for _name in _OPERATORS:
    _define(_name)
for _name in _COMPARISONS:
    _define_comparison(_name)


def size_of(length: Length, lease: watch.Lease | None, formula: Formula | None = None) -> RaggedSize:
    call = None if lease is None else watch.current_pass()
    if call is not None:
        call.offsets.add(id(length.axis.offsets))
    return _number(length.axis.bound, formula or formula_of(length), call, lease)  # type: ignore[no-any-return]


def same_size(first: RaggedSize, second: RaggedSize) -> bool:
    """In every row. Unless their formulas agree, this reads the lengths the first time."""
    if first.formula == second.formula:
        return True
    lengths = *first.formula.lengths(), *second.formula.lengths()
    is_readable = all(offsets_cache.is_readable(length.axis.offsets) for length in lengths)
    return (
        is_readable and first.value == second.value and torch.equal(first.formula.on_host(), second.formula.on_host())
    )


def plain_size(item: Any) -> Any:
    """An argument as a reshape's rule takes it: at the bounds, and marked if it came from a ragged axis."""
    kind = type(item)
    if kind is RaggedSize:
        return Bound(item.value)
    if kind is BatchSize:
        return int(item)
    if kind is ValueCount:
        return Bound(item.padded)
    return [*map(plain_size, item)] if kind in _SEQUENCES else item
