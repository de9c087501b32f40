"""Turn 0-d tensors and NumPy integers into Python's where an operator takes an integer, as torch's own parser does.

`__torch_function__` gets the arguments as they were written. A rule would put such a value into a layout's bound, or
miss it in an `isinstance(size, int)`.
"""

import functools
import inspect
import itertools
import numbers
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from jagged._base import torch_private

_MOST_AXES = 64
# What is left of `BroadcastingList1[int]`, and of an optional one, in an annotation.
_BROADCASTING_LISTS = ({"None"}, {"class", "NoneType"})


def with_plain_integers(
    rule: Callable[..., Any], func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """`rule`, behind a conversion of integer arguments if the types of this call's need one."""
    suspects = [key for key, given in (*enumerate(args), *kwargs.items()) if _has_dtype(given)]
    integers = {key: others for key, others in _integer_parameters(func, name).items() if key in suspects}
    if not integers:
        return rule

    def run(func: Any, /, *args: Any, **kwargs: Any) -> Any:
        def plain(key: int | str, given: Any) -> Any:
            return _plain(name, given, integers[key]) if key in integers else given

        options = {key: plain(key, given) for key, given in kwargs.items()}
        return rule(func, *itertools.starmap(plain, enumerate(args)), **options)

    return run


def _has_dtype(given: Any) -> bool:
    return any(
        hasattr(kind, "dtype") for kind in (map(type, given) if isinstance(given, (tuple, list)) else [type(given)])
    )


def _plain(op: str, given: Any, takes_others: bool) -> Any:
    """`takes_others` says that a tensor or a float has a meaning of its own here, as in `x.max(other)`."""
    if isinstance(given, list) or type(given) is tuple:
        return (list if isinstance(given, list) else tuple)(_plain(op, item, False) for item in given)
    if not hasattr(given, "dtype") or (takes_others and not isinstance(given, numbers.Integral)):
        return given
    try:
        return list(map(operator.index, given)) if given.ndim and len(given) != 1 else operator.index(given)
    except TypeError:
        raise TypeError(f"{op}: a size, count or axis must be an integer, not of {given.dtype}") from None


@functools.cache
def _integer_parameters(func: Any, name: str) -> dict[int | str, bool]:
    """The positions and names that take integers or lists of them, and whether each also takes a tensor or a float."""
    types: dict[int | str, list[str]] = {}
    for parameters in torch_private.overload_parameters(name):
        positional = [kind for _, kind, is_positional in parameters if is_positional]
        if len(positional) == 2 and positional[1].startswith("List["):  # a method also takes its sizes one by one
            positional += positional[1:] * _MOST_AXES
        for place, kind in enumerate(positional):
            types.setdefault(place, []).append(kind)
        for keyword, kind, _ in parameters:
            types.setdefault(keyword, []).append(kind)
    if inspect.isfunction(func) and not inspect.getfullargspec(func).varargs:  # its parameters may differ from ATen's
        by_schema, types = types, {}
        for place, (key, parameter) in enumerate(inspect.signature(func).parameters.items()):
            is_annotated = parameter.annotation is not parameter.empty
            types[place] = types[key] = [str(parameter.annotation)] if is_annotated else by_schema.get(key, [])
    if "dim" in types:
        types["axis"] = types["dim"]
    words = {key: set(re.findall(r"\w+", " ".join(kinds))) for key, kinds in types.items()}
    return {
        key: bool(used & {"Tensor", "float", "number"})
        for key, used in words.items()
        if used & {"int", "SymInt"} or used in _BROADCASTING_LISTS
    }
