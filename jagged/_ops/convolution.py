"""Convolve one long sequence, `[N, C]` or `[N, W, C]`, as an op opaque to the compiler if `N` is dynamic.

From torch 2.13 on, Inductor makes a convolution's backward pass specific to `N`, so every batch would compile.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jagged._ops.function import Function
from jagged._ops.library import registered

_OPTIONS = "int stride, int dilation, int groups, bool transposed, int output_padding, int[] across=[]"


class Options(NamedTuple):
    stride: int
    dilation: int
    groups: int
    transposed: bool = False
    output_padding: int = 0
    across: Sequence[int] = ()  # the stride, padding and dilation along `W`, if there is such an axis

    def for_images(self) -> tuple[Any, ...]:
        if self.across:
            return *zip((self.stride, 0, self.dilation), self.across, strict=True), False, (0, 0), self.groups
        return (1, self.stride), (0, 0), (1, self.dilation), self.transposed, (0, self.output_padding), self.groups


def as_image(sequence: torch.Tensor) -> torch.Tensor:
    """`[1, C, 1, N]` or `[1, C, N, W]`. The 2-D operators take that channels-last, where the 1-D ones would copy it."""
    return sequence[(None,) * (4 - sequence.dim())].permute(0, 3, 1, 2)


def from_image(image: torch.Tensor, rank: int = 2) -> torch.Tensor:
    return image.squeeze((0, 2)).t() if rank == 2 else image.squeeze(0).permute(1, 2, 0)


def _as_filters(weight: torch.Tensor) -> torch.Tensor:
    return weight.unsqueeze(2) if weight.dim() == 3 else weight


def _traceable(
    sequence: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, options: Options
) -> torch.Tensor:
    stride, padding, dilation, transposed, output_padding, groups = options.for_images()
    operands = as_image(sequence), _as_filters(weight), bias
    if transposed:
        return from_image(torch.conv_transpose2d(*operands, stride, padding, output_padding, groups, dilation))
    return from_image(torch.conv2d(*operands, stride, padding, dilation, groups), sequence.dim())


@registered(
    f"convolve(Tensor sequence, Tensor weight, Tensor? bias, {_OPTIONS}) -> Tensor",
    lambda sequence, weight, bias, *options: sequence.new_empty(
        _traceable(sequence, weight, bias, Options(*options)).shape
    ),
)
def _convolve(sequence: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *options: Any) -> torch.Tensor:
    return _traceable(sequence, weight, bias, Options(*options)).contiguous()


@registered(
    f"convolve_bwd(Tensor grad, Tensor sequence, Tensor weight, bool[2] wanted, {_OPTIONS}) -> Tensor[]",
    lambda grad, sequence, weight, wanted, *options: [
        operand.new_empty(operand.shape)
        for operand, is_wanted in zip((sequence, weight), wanted, strict=True)
        if is_wanted
    ],
)
def _convolve_bwd(
    grad: torch.Tensor, sequence: torch.Tensor, weight: torch.Tensor, wanted: list[bool], *options: Any
) -> list[torch.Tensor]:
    operands = as_image(grad), as_image(sequence), _as_filters(weight), None
    of_sequence, of_weight, _ = torch.ops.aten.convolution_backward(
        *operands, *Options(*options).for_images(), [*wanted, False]
    )
    grads = [from_image(of_sequence, sequence.dim()).contiguous()] if wanted[0] else []
    return [*grads, of_weight.reshape(weight.shape).contiguous()] if wanted[1] else grads


class _Convolve(Function):
    @staticmethod
    def forward(
        ctx: Any, sequence: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, options: Options
    ) -> Any:
        ctx.save_for_backward(sequence, weight)
        ctx.options = options
        return _convolve(sequence, weight, bias, *options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        *wanted, wants_bias, _ = ctx.needs_input_grad
        grads = _convolve_bwd(grad, *ctx.saved_tensors, wanted, *ctx.options) if any(wanted) else []
        of_bias = grad.sum(list(range(grad.dim() - 1))) if wants_bias else None
        return *(grads.pop(0) if is_wanted else None for is_wanted in wanted), of_bias, None


def convolve(sequence: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, options: Options) -> torch.Tensor:
    """Without padding along `N`, on operands that autocast has already cast."""
    if type(sequence.size(0)) is int or not sequence.is_floating_point():
        return _traceable(sequence, weight, bias, options)
    return _Convolve.apply(sequence, weight, bias, options)
