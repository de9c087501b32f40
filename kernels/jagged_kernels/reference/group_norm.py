"""The references for `jagged_kernels.layers.group_norm`. Autograd can follow them, and so can export."""

import torch

from jagged_kernels.common.tokens import rows_of, widest


class _Groups:
    """The groups of each row. One more row takes the tokens that unchecked offsets leave over."""

    def __init__(self, offsets: torch.Tensor, values: torch.Tensor, groups: int) -> None:
        self.row, self.shape = rows_of(offsets, values.size(0)), (groups, values.size(1) // groups)
        self.counts = torch.nn.functional.pad(offsets.diff() * self.shape[1], (0, 1)).clamp(min=1)[:, None]
        self.wide = torch.promote_types(values.dtype, torch.float32)

    def split(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.wide).unflatten(-1, self.shape)

    def mean(self, terms: torch.Tensor) -> torch.Tensor:
        """`[T, G, C / G]` to `[B + 1, G]`."""
        sums = widest(terms.sum(2))
        sums = sums.new_zeros(self.counts.size(0), self.shape[0]).scatter_add(
            0, self.row[:, None].expand_as(sums), sums
        )
        return (sums / self.counts).to(self.wide)

    def repeat(self, per_row: torch.Tensor) -> torch.Tensor:
        return per_row.index_select(0, self.row)[..., None]

    def standardize(self, values: torch.Tensor, eps: float) -> tuple[torch.Tensor, ...]:
        """The values at mean 0 and variance 1, what scaled them, and the means and variances."""
        mean = self.mean(values := self.split(values))
        variance = self.mean((deviations := values - self.repeat(mean)).square())
        scale = (self.repeat(variance) + eps).rsqrt()
        return deviations * scale, scale, mean, variance


def group_norm_fwd(
    values: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    offsets: torch.Tensor,
    max_len: int,
    groups: int,
    eps: float,
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    standard, _, mean, variance = _Groups(offsets, values, groups).standardize(values, eps)
    out = standard.flatten(1) if weight is None else standard.flatten(1) * weight
    out = (out if bias is None else out + bias).to(dtype, memory_format=torch.contiguous_format, copy=True)
    return [out, torch.stack([mean[:-1], variance[:-1]], 2)]


def group_norm_bwd(
    grad: torch.Tensor,
    values: torch.Tensor,
    weight: torch.Tensor | None,
    moments: torch.Tensor,
    offsets: torch.Tensor,
    max_len: int,
    eps: float,
) -> list[torch.Tensor]:
    """The moments are computed again, so that a second derivative reaches the values through them."""
    groups = _Groups(offsets, values, moments.size(1))
    (standard, scale, _, _), grad = groups.standardize(values, eps), groups.split(grad)
    scaled = grad if weight is None else grad * groups.split(weight)
    found = scaled - groups.repeat(groups.mean(scaled)) - standard * groups.repeat(groups.mean(scaled * standard))
    sums = torch.stack([(grad * standard).sum(0), grad.sum(0)])
    return [(found * scale).flatten(1).to(values.dtype).contiguous(), sums.flatten(1)]
