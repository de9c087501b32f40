"""Run a recurrent network on packed plain tensors, in time and memory that follow the number of values.

Only cuDNN has a kernel for packed input. Elsewhere torch slices it at every step, and the derivative of each slice
fills a tensor as large as the whole input, so its backward pass is quadratic. But between two steps at which a
row ends, packed input is an ordinary dense batch, and such a stretch is one call of torch's dense operator.
`total` values have fewer than `sqrt(2 * total)` stretches.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._ops.function import Function

# Autograd keeps about 10 kB of nodes for each step. A longer stretch is cut up, and each chunk is computed again
# in the backward pass.
_MOST_RECORDED_STEPS = 4096

Tensors = Sequence[torch.Tensor]


class Network(NamedTuple):
    """The arguments that `torch.lstm`, `torch.gru`, `torch.rnn_tanh` and `torch.rnn_relu` share."""

    op: Callable[..., tuple[torch.Tensor, ...]]
    weights: list[torch.Tensor]
    has_biases: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional


def _hidden(states: Tensors) -> Any:
    """An LSTM takes its two states in a list, and the others their one state bare."""
    return states if len(states) > 1 else states[0]


def run_packed(network: Network, data: torch.Tensor, batch_sizes: torch.Tensor, states: Tensors) -> Tensors:
    """The packed output, then the final states. `states` are `[layers * directions, rows, H]`."""
    return network.op(data, batch_sizes, _hidden(states), *network[1:])


def run_on_nothing(network: Network, data: torch.Tensor, states: Tensors) -> Tensors:
    """The same for no values, which torch refuses.

    Each result still depends on every operand: other processes may be waiting for those gradients.
    """
    zero = sum((operand[:0].sum() for operand in (*states, *network.weights)), data.sum())
    return zero.repeat(0, network.directions * states[0].size(2)), *(state + zero for state in states)


def run_in_stretches(network: Network, data: torch.Tensor, batch_sizes: torch.Tensor, states: Tensors) -> Tensors:
    """The same as `run_packed`."""
    rows, steps = (part.tolist() for part in batch_sizes.unique_consecutive(return_counts=True))
    sizes = [count * length for count, length in zip(rows, steps, strict=True)]
    sweeps = network.layers * network.directions
    initial = list(zip(*(state.split(1) for state in states), strict=True))
    per_sweep, finals = len(network.weights) // sweeps, []
    for layer in range(network.layers):
        if layer:
            data = torch.dropout(data, network.dropout, network.training)
        stretches = [part.unflatten(0, (-1, count)) for part, count in zip(data.split(sizes), rows, strict=True)]
        outputs = []
        for direction, sweep in enumerate((_forwards, _backwards)[: network.directions]):
            number = layer * network.directions + direction
            weights = network.weights[number * per_sweep : (number + 1) * per_sweep]
            parts, final = sweep(functools.partial(_advance, network, weights), stretches, initial[number])
            outputs.append(torch.cat([part.flatten(0, 1) for part in parts]))
            finals.append(final)
        data = torch.cat(outputs, 1) if network.bidirectional else outputs[0]
    return data, *map(torch.cat, zip(*finals, strict=True))


Advance = Callable[[torch.Tensor, Tensors], Tensors]


def _forwards(advance: Advance, stretches: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
    """After each stretch the last rows end, and their states are final."""
    outputs, ended = [], []
    for stretch, remaining in zip(stretches, [*(later.size(1) for later in stretches[1:]), 0], strict=True):
        output, *states = advance(stretch, states)
        states, last = zip(*(state.split([remaining, stretch.size(1) - remaining], 1) for state in states), strict=True)
        outputs.append(output)
        ended.append(last)
    return outputs, [torch.cat(parts[::-1], 1) for parts in zip(*ended, strict=True)]


def _backwards(advance: Advance, stretches: Tensors, initial: Tensors) -> tuple[Tensors, Tensors]:
    """Before each stretch more rows begin, from their initial states."""
    rows = [0, *(stretch.size(1) for stretch in stretches[::-1])]
    counts = [more - fewer for fewer, more in itertools.pairwise(rows)]
    joining = zip(*(state.split(counts, 1) for state in initial), strict=True)
    outputs: list[torch.Tensor] = []
    states: Tensors = []
    for stretch, fresh in zip(stretches[::-1], joining, strict=True):
        states = [torch.cat(pair, 1) for pair in zip(states, fresh, strict=True)] if states else fresh
        output, *states = advance(stretch.flip(0), states)
        outputs.append(output.flip(0))
    return outputs[::-1], states


def _advance(network: Network, weights: Tensors, stretch: torch.Tensor, states: Tensors) -> Tensors:
    """One layer in one direction over a dense `[steps, rows, C]`: the output, then the states."""
    count = len(states)

    def run(inputs: torch.Tensor, *others: torch.Tensor) -> Tensors:
        hidden = _hidden([state.contiguous() for state in others[:count]])
        return network.op(inputs, hidden, others[count:], network.has_biases, 1, 0.0, network.training, False, False)

    if stretch.size(0) <= _MOST_RECORDED_STEPS:
        return run(stretch, *states, *weights)
    outputs = []
    for chunk in stretch.split(_MOST_RECORDED_STEPS):
        output, *states = _Recomputed.apply(run, chunk, *states, *weights)
        outputs.append(output)
    return torch.cat(outputs), *states


class _Recomputed(Function):
    """Unlike torch's checkpoints, this keeps no nodes and also works under `torch.autograd.grad`."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensors], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        kind = tensors[0].device.type
        ctx.run = run
        ctx.autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False)
        ctx.save_for_backward(*tensors)
        return tuple(run(*tensors))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        again, needed = torch.is_grad_enabled(), ctx.needs_input_grad[1:]
        with torch.enable_grad(), ctx.autocast:
            # New nodes, or the weights would also collect what reaches them through the earlier chunks.
            tensors = [
                tensor.view_as(tensor) if again else tensor.detach().requires_grad_(need)
                for tensor, need in zip(ctx.saved_tensors, needed, strict=True)
            ]
            outputs = ctx.run(*tensors)
        tracked = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if output.requires_grad]
        inputs = [tensor for tensor, need in zip(tensors, needed, strict=True) if need]
        found = iter(torch.autograd.grad([o for o, _ in tracked], inputs, [g for _, g in tracked], create_graph=again))
        return None, *(next(found) if need else None for need in needed)


class _Permute(Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inverse, order)
        return values.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _Permute.apply(grad, *ctx.saved_tensors), None, None


def permute(values: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
    """`values[order]`, whose gradient is a gather too. Torch's would add into zeros, with slow atomics."""
    return _Permute.apply(values, order, inverse)
