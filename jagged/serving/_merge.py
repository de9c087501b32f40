"""Merge the results of attention over disjoint sets of keys."""

import torch

from jagged._base.checks import require_same_device
from jagged._ops.library import FLOAT_DTYPES, wide_dtype
from jagged._ops.serving.merge import State, merge, merge_in_place
from jagged._tensor.tensor import JaggedTensor
from jagged.serving._operands import edit_in_place, entry, like, require_same_rows, values_of


@entry()
def merge_state(v_a: torch.Tensor, s_a: torch.Tensor, v_b: torch.Tensor, s_b: torch.Tensor) -> State:
    """The attention state of two sets of keys together, from the state of each.

    A state is an output `v [n, H, D]` and the log-sum-exp `s [n, H]` of its scores, in base 2. All four may be jagged,
    as `[B, j, H, D]` and `[B, j, H]`. The merged s is float32, or float64 if v is. A state whose s is -inf is empty,
    and its v is ignored; two of them give (0, -inf). Gradients flow to every operand.

    >>> v, s = torch.eye(2).view(2, 1, 1, 2), torch.tensor([1.0, 3.0]).view(2, 1, 1)
    >>> merge_state(v[0], s[0], v[1], s[1])
    (tensor([[[0.2000, 0.8000]]]), tensor([[3.3219]]))
    """
    v, s = merge(*_checked_pair("merge_state", v_a=v_a, s_a=s_a, v_b=v_b, s_b=s_b))
    return like(v_a, v), like(v_a, s)


@entry()
def merge_state_in_place(
    v: torch.Tensor, s: torch.Tensor, v_other: torch.Tensor, s_other: torch.Tensor, mask: torch.Tensor | None = None
) -> None:
    """Overwrite `v [n, H, D]` and `s [n, H]` with the result of `merge_state`. It has no gradient.

    `s` must be float32, or float64 if v is. Tokens at which a bool `mask [n]` is false stay as they are. With jagged
    states, the mask is a jagged `[B, j]` or has an entry for each value.

    >>> v, s = torch.zeros(2, 1, 1), torch.zeros(2, 1)
    >>> merge_state_in_place(v, s, v + 4, s.clone(), torch.tensor([True, False]))
    >>> v.flatten().tolist(), s.flatten().tolist()
    ([2.0, 0.0], [1.0, 0.0])
    """
    op = "merge_state_in_place"
    (own_v, other_v), (own_s, other_s) = _checked_pair(op, v=v, s=s, v_other=v_other, s_other=s_other)
    if s.dtype != own_s.dtype:
        raise ValueError(f"{op}: s must be {own_s.dtype} to hold the result, not {s.dtype}")
    if mask is not None:
        if isinstance(mask, JaggedTensor):
            require_same_rows(op, v=v, mask=mask)
        mask = values_of(mask, op, "mask", (torch.bool,))
        if mask.shape != own_v.shape[:1]:
            raise ValueError(f"{op}: mask needs one entry for each of {own_v.size(0)} tokens, not {list(mask.shape)}")
        require_same_device(op, (own_v, mask))

    def compute() -> State:
        new_v, new_s = merge([own_v, other_v], [own_s, other_s])
        if mask is None:
            return new_v, new_s
        return new_v.where(mask[:, None, None], own_v), new_s.where(mask[:, None], own_s)

    edit_in_place(op, (v, s), (v_other, s_other), lambda *own: merge_in_place(*own, other_v, other_s, mask), compute)


@entry()
def merge_states(v: torch.Tensor, s: torch.Tensor) -> State:
    """`merge_state` over the K states in `v [n, K, H, D]` and `s [n, K, H]`, to `[n, H, D]` and `[n, H]`.

    K may be ragged: jagged `[n, j, H, D]` and `[n, j, H]` give each token its own number of states, and a dense
    result. Or n may: jagged `[B, j, K, H, D]` and `[B, j, K, H]` give a jagged one. No states give (0, -inf).

    >>> v = torch.tensor([[1.0, 0.0], [0.0, 1.0], [2.0, 2.0]]).view(1, 3, 1, 2)
    >>> merge_states(v, torch.tensor([1.0, 3.0, 1.0]).view(1, 3, 1))
    (tensor([[[0.5000, 1.0000]]]), tensor([[3.5850]]))
    """
    op = "merge_states"
    values, scores = values_of(v, op, "v", FLOAT_DTYPES), values_of(s, op, "s", FLOAT_DTYPES)
    require_same_rows(op, v=v, s=s)
    require_same_device(op, (values, scores))
    is_ragged = isinstance(v, JaggedTensor) and values.dim() == 3
    if not (is_ragged or values.dim() == 4) or scores.shape != values.shape[:-1]:
        raise ValueError(f"{op}: v and s must be [n, K, H, D] and [n, K, H], not {list(v.shape)} and {list(s.shape)}")
    states = [values], [scores.to(wide_dtype(values.dtype))]
    if is_ragged:
        return merge(*states, v._offsets)  # type: ignore[attr-defined]
    values, scores = merge(*states)
    return like(v, values), like(v, scores)


def _checked_pair(op: str, **operands: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Of two states, the values of each v, and of each s in the dtype of the arithmetic."""
    v_a, s_a, v_b, s_b = plain = [values_of(x, op, name, FLOAT_DTYPES) for name, x in operands.items()]
    require_same_rows(op, **operands)
    require_same_device(op, plain)
    shape, dtype = v_a.shape, v_a.dtype
    if len(shape) != 3 or v_b.shape != shape or not s_a.shape == s_b.shape == shape[:2]:
        found = ", ".join(f"{name} is {list(x.shape)}" for name, x in operands.items())
        raise ValueError(f"{op}: both states must be [n, H, D] and [n, H], or jagged with B and j for n; but {found}")
    if v_b.dtype != dtype:
        raise ValueError(f"{op}: the two v are {dtype} and {v_b.dtype}; convert one with .to()")
    wide = wide_dtype(dtype)
    return [v_a, v_b], [s if s.dtype == wide else s.to(wide) for s in (s_a, s_b)]
