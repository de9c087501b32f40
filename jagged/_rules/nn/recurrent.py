"""RNN, GRU and LSTM along the ragged axis, through torch's packed form: step by step, longest rows first.

Each row stops at its own end, and a reverse direction starts there. An empty row keeps its initial state.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from jagged._ops.rnn import Network, permute, run_in_stretches, run_on_nothing, run_packed
from jagged._rules.generic.lengths import host_offsets
from jagged._rules.registry import FUNCTION, implements
from jagged._structure import offsets_cache
from jagged._structure.offsets_cache import upload
from jagged._tensor.autograd import unwrap
from jagged._tensor.exports import packing
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_result

# cuDNN may size its buffers by rows times steps. A call gets at most this many such places for each value,
# unless they are few in any case.
_PLACES_PER_VALUE, _FEW_PLACES = 4, 2**18


def _host_offsets(func: Any, x: torch.Tensor, batch_first: bool) -> torch.Tensor:
    """Reads the device the first time, since the number of rows at each step decides what is launched."""
    if not isinstance(x, JaggedTensor):
        raise unsupported(func, "other than as its input")
    if x._layout.axes != ((0, 1) if batch_first else (1, 0)):
        raise ValueError(
            f"{name_of(func)}: with batch_first={batch_first} the input must be "
            f"{'[B, j, C]' if batch_first else '[j, B, C]'}, but in {list(x.shape)} the batch and ragged axes are "
            f"{x._layout.axes}; transpose it, or change batch_first"
        )
    host = host_offsets(name_of(func), x)
    if offsets_cache.summarize(x._offsets, "offsets")[0] != x._values.size(0):
        raise ValueError(f"{name_of(func)}: the offsets do not end at the number of values, {x._values.size(0)}")
    return host


def _similar_rows(lengths: torch.Tensor) -> Iterator[slice]:
    """Cut falling, positive lengths into groups that padding would not inflate.

    The longest rows of successive groups shrink by `_PLACES_PER_VALUE`, so there are few, and few more steps.
    """
    start = 0
    while start < lengths.size(0):
        places = lengths[start] * torch.arange(1, lengths.size(0) - start + 1, device=lengths.device)
        fits = (places <= _PLACES_PER_VALUE * lengths[start:].cumsum(0)) | (places <= _FEW_PLACES)
        stop = start + int(fits.sum())
        yield slice(start, stop)
        start = stop


def _has_packed_kernel(values: torch.Tensor) -> bool:
    return values.is_cuda and torch.backends.cudnn.is_available() and torch.backends.cudnn.enabled


def in_place_order(parts: Sequence[torch.Tensor], places: torch.Tensor, dim: int) -> torch.Tensor:
    """Undo `index_select(dim, places)`, a permutation, whose result was cut into `parts`."""
    joined = parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)
    return torch.empty_like(joined, memory_format=torch.contiguous_format).index_copy_(dim, places, joined)


@implements("lstm", "gru", "rnn_tanh", "rnn_relu", route=FUNCTION)
def recurrent(func: Any, x: JaggedTensor, hx: Any, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    """The output is jagged, and the final states are dense."""
    if isinstance(args[0] if args else None, torch.Tensor) or "batch_sizes" in kwargs:
        raise unsupported(func, "inside a PackedSequence", "Pass the JaggedTensor itself, or x.to_packed().")
    network, batch_first = _network(func, *args, **kwargs)
    host, states = _host_offsets(func, x, batch_first), list(hx) if isinstance(hx, (list, tuple)) else [hx]
    _require_fit(func, network, x, states)
    values = unwrap(x)
    if not values.size(0):
        output, *finals = run_on_nothing(network, values, states)
        return wrap(output, x._layout), *finals

    lengths, rows = host.diff().sort(descending=True, stable=True)
    lengths = lengths[lengths > 0]
    packed = _has_packed_kernel(values)
    groups = list(_similar_rows(lengths)) if packed else [slice(0, lengths.size(0))]
    packings = [packing(host[rows[group]], lengths[group], values.device) for group in groups]
    places = torch.cat([group_places for group_places, _ in packings])
    rows = upload(rows, values.device)

    back = torch.empty_like(places).scatter_(0, places, torch.arange(places.size(0), device=places.device))
    inputs = [permute(values, places, back)]
    if len(groups) > 1:
        inputs = [*inputs[0].split([group_places.size(0) for group_places, _ in packings])]
    states = [state.index_select(1, rows) for state in states]
    run = run_packed if packed else run_in_stretches
    results = [
        run(network, data, batch_sizes, [state[:, group].contiguous() for state in states])
        for group, data, (_, batch_sizes) in zip(groups, inputs, packings, strict=True)
    ]
    outputs, *ended = zip(*results, strict=True)
    finals = [
        in_place_order([*parts, state[:, lengths.size(0) :].to(parts[0].dtype)], rows, 1)
        for parts, state in zip(ended, states, strict=True)
    ]
    return wrap_result(permute(torch.cat(outputs) if outputs[1:] else outputs[0], back, places), x._layout), *finals


def _network(
    func: Any,
    params: Sequence[torch.Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Network, bool]:
    op = getattr(torch, name_of(func))
    return Network(op, list(params), has_biases, num_layers, dropout, train, bidirectional), batch_first


def _require_fit(func: Any, network: Network, x: JaggedTensor, states: list[torch.Tensor]) -> None:
    if any(isinstance(tensor, JaggedTensor) for tensor in (*states, *network.weights)):
        raise unsupported(func, "other than as its input")
    if x.dim() != 3 or x.size(2) != network.weights[0].size(1):
        raise ValueError(f"{name_of(func)}: expected {network.weights[0].size(1)} features, but got {list(x.shape)}")
    leading = network.layers * network.directions, x._layout.rows
    for state in states:
        if state.dim() != 3 or state.shape[:2] != leading:
            raise ValueError(f"{name_of(func)}: a state must be {[*leading, 'H']}, but one is {list(state.shape)}")


@implements("_pack_padded_sequence", route=FUNCTION)
def pack_padded_sequence(func: Any, x: JaggedTensor, lengths: torch.Tensor, batch_first: bool) -> Any:
    """The first `lengths[i]` values of each row, for models that pack their input themselves."""
    host = _host_offsets(func, x, batch_first)
    if not lengths.is_cpu or lengths.shape != (x._layout.rows,) or not lengths.numel():
        raise ValueError(
            f"pack_padded_sequence: lengths must be on the CPU, with one for each of {x._layout.rows} > 0 rows, "
            f"but they are {list(lengths.shape)} on {lengths.device}"
        )
    if (wrong := ((lengths < 1) | (lengths > host.diff())).nonzero()).numel():
        row = int(wrong[0])
        raise ValueError(
            f"pack_padded_sequence: a length of {int(lengths[row])} was given for a row of {int(host.diff()[row])} "
            "values; each must be positive and at most its row's"
        )
    if (lengths.diff() > 0).any():
        raise ValueError("pack_padded_sequence: the lengths must fall from row to row; pass enforce_sorted=False")
    places, batch_sizes = packing(host[:-1], lengths, x.device)
    return unwrap(x).index_select(0, places), batch_sizes
