"""Check the operands of `scaled_dot_product_attention`, and find their batch, head, query and key axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jagged._base.checks import require_same_device, require_tensor
from jagged._ops import padding
from jagged._ops.indices import uniform_offsets
from jagged._ops.library import FLOAT_DTYPES
from jagged._rules.lowering.broadcasting import place_dense, placement_of, values_at_rank
from jagged._structure import levels
from jagged._structure.layout import Layout, sequences
from jagged._structure.size import larger
from jagged._tensor.rule_table import unsupported
from jagged._tensor.tensor import JaggedTensor

OP = "scaled_dot_product_attention"
NAMES = ("query", "key", "value")


class Tokens(NamedTuple):
    """The queries or the keys of all rows. In the layout, they stand on the last axis but one."""

    layout: Layout
    total: int


class Shapes(NamedTuple):
    """The scores are `[*leading, queries, keys]`, where the batch axis is one of the leading axes."""

    leading: list[int]
    batch_dim: int
    queries: Tokens | None  # None: a dense axis
    keys: Tokens | None

    @property
    def rank(self) -> int:
        return len(self.leading) + 2

    @property
    def rows(self) -> int:
        return self.leading[self.batch_dim]

    @property
    def heads(self) -> list[int]:
        return [size for dim, size in enumerate(self.leading) if dim != self.batch_dim]

    def uniform(self, rows: int, length: int) -> Tokens:
        """A dense axis as rows of one length."""
        like = next(side for side in (self.queries, self.keys) if side is not None).layout.offsets
        layout = sequences(uniform_offsets(like, rows, length), rows, length, (self.batch_dim, self.rank - 2))
        return Tokens(layout, rows * length)


def require_operands(operands: Sequence[torch.Tensor], masks: Sequence[torch.Tensor]) -> None:
    """The checks that do not depend on where the rows are."""
    query, key, _ = (require_tensor(x, name, 2) for x, name in zip(operands, NAMES, strict=True))
    require_same_device(OP, (*operands, *masks))
    if query.dtype not in FLOAT_DTYPES or any(x.dtype != query.dtype for x in operands):
        raise ValueError(
            f"{OP}: query, key and value need one floating-point dtype, but have "
            f"{', '.join(str(x.dtype) for x in operands)}; convert them with .to()"
        )
    for mask in masks:
        if mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise ValueError(f"{OP}: attn_mask must be bool, float32 or the query's {query.dtype}, not {mask.dtype}")
    if query.size(-1) != key.size(-1):
        raise ValueError(f"{OP}: query has head size {query.size(-1)} but key {key.size(-1)}; both need the same")


def shapes_of(func: Any, operands: Sequence[torch.Tensor], masks: Sequence[torch.Tensor], enable_gqa: bool) -> Shapes:
    rank = max(x.dim() for x in operands)
    for mask in masks:
        if mask.dim() > rank:
            raise ValueError(f"{OP}: attn_mask {list(mask.shape)} has more axes than the scores, which have {rank}")
    named = [*zip(NAMES, operands, strict=True), *(("attn_mask", mask) for mask in masks)]
    jagged = [(name, x) for name, x in named if isinstance(x, JaggedTensor)]
    example = jagged[0][1]
    batch_dim, rows = example._layout.axes[0] + rank - example.dim(), example._layout.rows
    found: dict[bool, Tokens] = {}  # by whether it describes the keys
    for name, x in jagged:
        batch, *ragged = (axis - x.dim() for axis in x._layout.axes)
        if batch >= -2 or batch != batch_dim - rank or not {*ragged} <= ({-2, -1} if name == "attn_mask" else {-2}):
            raise unsupported(
                func,
                f"whose batch and ragged axes are {x._layout.axes} of {list(x.shape)}, as its {name}: query, key and "
                "value need to be like [B, H, j, D], and a mask like [B, 1, 1, j], [B, 1, j, 1] or [B, H, j, j]",
            )
        if x._layout.rows != rows:
            raise ValueError(f"{OP}: {jagged[0][0]} has {rows} rows but {name} {x._layout.rows}; both need the same")
        for dim in ragged:
            is_keys = dim == -1 or name in ("key", "value")
            own = _along(x, dim, (batch_dim, rank - 2))
            found[is_keys] = _common(found.get(is_keys, own), own, f"{'key' if is_keys else 'query'} and {name}")
    leading = _leading_sizes(operands, rank, batch_dim, rows, enable_gqa)
    shapes = Shapes(leading, batch_dim, found.get(False), found.get(True))
    _, key, value = operands
    if shapes.keys is None and key.size(-2) != value.size(-2):
        raise ValueError(f"{OP}: key has length {key.size(-2)} but value {value.size(-2)}; both need the same")
    for mask in masks:
        require_mask_fits(mask.shape, shapes, operands, mask._layout.axes[1:] if isinstance(mask, JaggedTensor) else ())
    return shapes


def _along(x: JaggedTensor, dim: int, axes: tuple[int, int]) -> Tokens:
    """The rows along a ragged axis. Offsets that were edited are checked on the way."""
    layout = x._layout
    layout.require_current(x._values)
    total = x._values.size(0) if layout.is_sequences else layout.axis_at(dim + x.dim()).total
    return Tokens(levels.only(layout, dim + x.dim(), axes), total)  # type: ignore[arg-type]


def has_two_ragged_axes(x: Any) -> bool:
    return isinstance(x, JaggedTensor) and len(x._layout.ragged) > 1


def _common(first: Tokens, second: Tokens, names: str) -> Tokens:
    layout, other = first.layout, second.layout
    layout.require_same_rows(other, f"{OP}, comparing {names}")
    if first.total != second.total:  # unchecked offsets can be equal all the same
        raise ValueError(f"{OP}: {names} hold {first.total} and {second.total} tokens; both need the same lengths")
    if layout.max_len is other.max_len:
        return first
    return Tokens(layout.with_bound(larger(layout.max_len, other.max_len)), first.total)


def padded_shape(shape: Sequence[int], rank: int) -> list[int]:
    return [*[1] * (rank - len(shape)), *shape]


def _leading_sizes(operands: Sequence[Any], rank: int, batch_dim: int, rows: int, enable_gqa: bool) -> list[int]:
    leading = []
    for dim, sizes in enumerate(zip(*(padded_shape(x.shape, rank)[:-2] for x in operands), strict=True)):
        is_grouped = enable_gqa and dim == rank - 3 and dim != batch_dim
        size = rows if dim == batch_dim else sizes[0] if is_grouped else next((n for n in sizes if n != 1), 1)
        for name, own in zip(NAMES, sizes, strict=True):
            if own == size or own == 1 or (is_grouped and own != 0 and size % own == 0):
                continue
            if dim == batch_dim:
                raise ValueError(f"{OP}: there are {rows} rows, but {name} has batch size {own}; it needs {rows} or 1")
            need = "those of key and value must divide the query's" if is_grouped else "they must be equal or 1"
            raise ValueError(
                f"{OP}: query, key and value have {sizes[0]}, {sizes[1]} and {sizes[2]} heads along axis {dim}; {need}"
                f"{'' if enable_gqa else '. For grouped heads, pass enable_gqa=True'}"
            )
        leading.append(size)
    return leading


def require_mask_fits(
    shape: Sequence[int], shapes: Shapes, operands: Sequence[torch.Tensor], ragged_dims: Sequence[int] = ()
) -> None:
    """`ragged_dims` are the mask's own, whose lengths are compared elsewhere."""
    sizes = padded_shape(shape, shapes.rank)
    if any(own != 1 and own != size for own, size in zip(sizes, shapes.leading, strict=False)):
        raise ValueError(f"{OP}: attn_mask {list(shape)} does not broadcast to the batch and heads, {shapes.leading}")
    for dim, name, side, x in ((-2, "queries", shapes.queries, operands[0]), (-1, "keys", shapes.keys, operands[1])):
        size = sizes[dim]
        if len(shape) + dim in ragged_dims or size == 1:
            continue
        if size != x.size(-2) if side is None else size < side.layout.max_len:
            need = x.size(-2) if side is None else f"at least max_len, {side.layout.max_len}"
            raise ValueError(f"{OP}: attn_mask {list(shape)} has size {size} along the {name}, and needs 1 or {need}")


def token_values(func: Any, x: torch.Tensor, tokens: Tokens, is_uniform: bool, rank: int) -> torch.Tensor:
    """An operand as `[total, *heads, D]`. Along a ragged axis, a dense one is read as any dense operand is."""
    if isinstance(x, JaggedTensor):
        return values_at_rank(x, rank)
    layout, total = tokens
    placement = placement_of(placed := place_dense(func, x, layout, rank), layout)
    if is_uniform:
        return placed.expand(layout.rows, *placed.shape[1:]).flatten(0, 1)
    if placement is None:
        return placed[0].expand(total, *placed.shape[2:])
    return padding.from_dense(placed, layout.offsets, total, placement, layout.max_len)
