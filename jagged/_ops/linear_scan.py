"""The recurrence `h[t] = a[t] * h[t - 1] + b[t]` along each row of `[T, *F]`, with derivatives of every order."""

from typing import Any

import torch

from jagged._ops.copy_rows import Runs, copy_runs
from jagged._ops.function import Function
from jagged._ops.library import memo_of, needs_history, on_saved_backend, registered, save
from jagged._ops.scan import carry_back, previous
from jagged._ops.segmented import Rows, launchers_along_rows


@registered(
    "linear_scan(Tensor a, Tensor b, Tensor? initial, Tensor offsets, SymInt max_len) -> Tensor",
    lambda a, b, initial, offsets, max_len: b.new_empty(b.shape),
)
def _forward(
    a: torch.Tensor, b: torch.Tensor, initial: torch.Tensor | None, offsets: torch.Tensor, max_len: int
) -> Any:
    return launchers_along_rows(b, b.dtype).linear_scan_fwd(a, b, initial, offsets, max_len, memo_of(offsets))


@registered(
    "linear_scan_bwd(Tensor grad, Tensor a, Tensor? states, Tensor? initial, Tensor offsets, SymInt max_len) "
    "-> Tensor[]",
    lambda grad, a, states, initial, offsets, max_len: [a.new_empty(a.shape) for _ in range(2 - (states is None))],
)
def _backward(
    grad: torch.Tensor,
    a: torch.Tensor,
    states: torch.Tensor | None,
    initial: torch.Tensor | None,
    offsets: torch.Tensor,
    max_len: int,
) -> Any:
    launchers = launchers_along_rows(a, a.dtype)
    return launchers.linear_scan_bwd(grad, a, states, initial, offsets, max_len, memo_of(offsets))


def _first_tokens(offsets: torch.Tensor, total: int) -> tuple[Runs, Runs]:
    """The runs that take the first token of each row, or 0 for an empty one, and the runs back."""
    each = torch.arange(offsets.size(0), device=offsets.device)
    return Runs(offsets.size(0) - 1, each, offsets[:-1].long(), offsets), Runs(total, offsets, each[:-1], each)


class _LinearScan(Function):
    @staticmethod
    def forward(
        ctx: Any, a: torch.Tensor, b: torch.Tensor, initial: torch.Tensor | None, offsets: torch.Tensor, max_len: int
    ) -> Any:
        states = _forward(a, b, initial, offsets, max_len)
        save(ctx, a, offsets, *((states, initial) if ctx.needs_input_grad[0] else (None, None)))
        ctx.max_len = max_len
        return states

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        a, offsets, states, initial = ctx.saved_tensors
        rows, of_a, of_initial = Rows(offsets, ctx.max_len), None, None
        if torch.is_grad_enabled():  # these gradients will be differentiated
            of_b = carry_back(grad, a, rows, False)
            if states is not None:
                before = previous(states, rows, False, 0)
                if initial is not None:
                    before = before + copy_runs(initial, *_first_tokens(offsets, a.size(0))[::-1])
                of_a = of_b * before.conj()
        else:
            grads = _backward(grad, a, states, initial, *rows)
            of_b, of_a = grads[0], None if states is None else grads[1]
        if ctx.needs_input_grad[2]:
            runs = _first_tokens(offsets, a.size(0))
            of_initial = copy_runs(of_b, *runs) * copy_runs(a, *runs).conj()
        return of_a, of_b, of_initial, None, None


def linear_scan(a: torch.Tensor, b: torch.Tensor, initial: torch.Tensor | None, rows: Rows) -> Any:
    """`a` and `b` have one shape and dtype, and so has `initial [B, *F]` but for its first axis."""
    is_recorded = needs_history(a, b) or (initial is not None and needs_history(initial))
    return (_LinearScan.apply if is_recorded else _forward)(a, b, initial, *rows)
