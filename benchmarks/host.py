"""Host time for each call on a tiny input, where the device is never the limit."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import jagged
from benchmarks.table import cell
from benchmarks.timing import host_time

_OVERHEAD_BAR, _KERNEL_BAR = 15, 45
_ADD_BARS = 1.9, 2.5  # times a plain tensor's, without and with history
_ROUNDS, _CALLS = 15, 200


def _contenders(device: str, requires_grad: bool) -> Iterator[tuple[str, dict[str, Callable[[], Any]]]]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, requires_grad=requires_grad)

    values, weight, bias, c = random(17, 64), random(64, 64), random(64), random(4, 1, 64)
    x = jagged.from_lengths(values, [3, 5, 2, 7])
    nested: Any = torch.nested.nested_tensor_from_jagged(values, x.offsets(), min_seqlen=2, max_seqlen=7)
    calls: dict[str, Callable[[torch.Tensor], Any]] = {
        "add": lambda t: t + t,
        "linear": lambda t: F.linear(t, weight, bias),
        "layer_norm": lambda t: F.layer_norm(t, (64,), bias, bias),
    }
    for name, call in calls.items():
        forms = {"ours": x, "plain": values, "nested": nested}
        yield name, {label: lambda call=call, form=form: call(form) for label, form in forms.items()}  # type: ignore[misc]
    yield "to_dense", {"ours": lambda: x.to_dense(), "nested": lambda: nested.to_padded_tensor(0.0)}
    yield "x * c", {"ours": lambda: x * c, "nested": lambda: nested * c}
    yield "x.sum(1)", {"ours": lambda: x.sum(1), "nested": lambda: nested.sum(1)}
    yield "cat, ragged", {"ours": lambda: torch.cat([x, x], 1)}
    yield "transpose", {"ours": lambda: x.transpose(1, 2), "plain": lambda: values.transpose(0, 1)}
    size = x.size(1)  # from here on, every call is watched
    yield "add, T alive", {"ours": lambda: x + x, "plain": lambda: values + values}
    yield "table[:T]", {"ours": lambda: weight[:size]}


def measure(device: str) -> Iterator[dict[str, Any]]:
    """With history, only `add` has a bar."""
    for requires_grad in (False, True):
        for name, contenders in _contenders(device, requires_grad):
            results = {label: run() for label, run in contenders.items()}
            for label in set(results) - {"ours"} if name != "transpose" else ():
                torch.testing.assert_close(_values(results["ours"]), _values(results[label]))
            # Taking turns spreads any drift of the machine evenly over the contenders.
            rounds = [{label: host_time(run, _CALLS) for label, run in contenders.items()} for _ in range(_ROUNDS)]
            times = {label: statistics.median(times[label] for times in rounds) for label in contenders}
            bar = None
            if not requires_grad and "nested" in times:
                bar = times["plain"] + _OVERHEAD_BAR if "plain" in times else _KERNEL_BAR
            if name == "add":
                bar = min(times["plain"] * _ADD_BARS[requires_grad], bar or math.inf)
            yield {"call": name + ", with history" * requires_grad, **times, "bar": bar}


def heading() -> str:
    return f"{'host time':26}{''.join(map(cell, ('ours', 'plain', 'nested', 'bar')))}"


def line(record: dict[str, Any]) -> str:
    verdict = "over the bar" if record["bar"] and record["ours"] > record["bar"] else ""
    cells = "".join(cell(record.get(label)) for label in ("ours", "plain", "nested", "bar"))
    return f"{record['call']:26}{cells}  {verdict}".rstrip()


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.values() if tensor.is_nested or isinstance(tensor, jagged.JaggedTensor) else tensor
