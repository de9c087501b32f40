"""The operators that treat the entries of a batch independently, each with its signature. No others fall back."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base.checks import one_list, positive_dim
from jagged._rules.fallback.run import declare
from jagged._rules.fallback.signature import Labels, axes, is_loop, written
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor


def _spatial(count: int) -> Labels:
    return [f"s{k}" for k in range(count)]


def _resized(labels: Labels, sizes: Any) -> Labels:
    """The labels of a result whose sizes the caller may fix, all at once or one by one."""
    sizes = sizes if isinstance(sizes, Sequence) else [sizes] * len(labels)
    return [label if size is None else "_" for label, size in zip(labels, sizes[-len(labels) :], strict=False)]


def _dims(call: Call, dims: Any) -> list[int]:
    return [positive_dim(dim, call[call.parameters[0]].dim(), call.name) for dim in one_list(dims)]


# Layers on signals, images and volumes


def _convolution(call: Call) -> str:
    spatial = _spatial(call["weight"].dim() - 2)
    return written([["...", "c", *spatial]], ["...", "_", *spatial])


def _pooling(count: int, call: Call) -> str:
    spatial = _spatial(count)
    loops = ["N", "C"] if call["input"].dim() > count + 1 else ["C"]
    draws = ["_random_samples=N" if len(loops) > 1 else "_random_samples=_", "C", "_"]  # of fractional pooling
    loops = ["..."] if call["_random_samples"] is None else loops
    return written([[*loops, *spatial], draws], [*loops, *_resized(spatial, call["output_size"])])


def _unpooling(count: int, call: Call) -> str:
    labels = ["...", *_spatial(count)]
    return written([labels, labels], ["...", *_resized(labels[1:], call["output_size"])])


def _interpolation(call: Call) -> str:
    spatial = _spatial(call["input"].dim() - 2)
    return written([["N", "C", *spatial]], ["N", "C", *_resized(spatial, call["size"])])


def _within_entries(call: Call) -> str:
    labels = ["N", *_spatial(call["input"].dim() - 1)]
    return written([labels], labels)


def _instance_norm(call: Call) -> str | None:
    updates_statistics = call["use_input_stats"] and not (call["running_mean"] is call["running_var"] is None)
    return None if updates_statistics else _within_entries(call)


def _grid_sample(call: Call) -> str:
    spatial = _spatial(call["input"].dim() - 2)
    places = [f"p{label}" for label in spatial]
    return written([["N", "c", *spatial], ["N", *places, "_"]], ["N", "c", *places])


def _unfold(call: Call) -> str | None:
    return None if call.func is torch.Tensor.unfold else "... c h w -> ... c h|w"


declare("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution", _convolution)
for _count in (1, 2, 3):
    for _kind in ("avg", "lp", "max", "adaptive_avg", "adaptive_max", "fractional_max"):
        if (_kind, _count) != ("fractional_max", 1):
            _name = f"{_kind}_pool{_count}d"
            declare(f"{_name} {_name}_with_indices" if "max" in _kind else _name, functools.partial(_pooling, _count))
    declare(f"max_unpool{_count}d", functools.partial(_unpooling, _count))
declare("interpolate", _interpolation)
declare("grid_sample grid_sampler grid_sampler_2d grid_sampler_3d", _grid_sample)
declare("unfold im2col", _unfold)
declare("fold col2im", "... c l -> ... c _ _")
declare("pixel_shuffle pixel_unshuffle", "... c h w -> ... c h w")
declare("channel_shuffle native_channel_shuffle", "N c ... -> N c ...")
declare("group_norm local_response_norm", _within_entries)
declare("instance_norm", _instance_norm)
declare("prelu", "N c ... -> N c ...")
declare("bilinear", "... a, ... b -> ... _")

# Transforms


def _fft(call: Call) -> str:
    """A size that the caller gives is the same for all rows; -1 stands for the input's own."""
    rank, dims = call["input"].dim(), call["dim"]
    sizes = call["n"] if call["s"] is None else call["s"]
    sizes = None if sizes is None else one_list(sizes)
    dims = _dims(call, list(range(-len(sizes) if sizes else -rank, 0)) if dims is None else dims)
    fixed = {dim for dim, size in zip(dims, sizes or (), strict=False) if size != -1}
    labels = axes(rank, dims)
    return written([labels], ["_" if dim in fixed else label for dim, label in enumerate(labels)])


def _stft(call: Call) -> str:
    is_complex = call["return_complex"]
    if is_complex is None:
        is_complex = any(x is not None and x.is_complex() for x in (call["input"], call["window"]))
    return "... t -> ... _ t" if is_complex else "... t -> ... _ t _"


def _along_dims(call: Call) -> str:
    rank = call["input"].dim()
    labels = axes(rank, range(rank) if call["dim"] is None else _dims(call, call["dim"]))
    return written([labels], labels)


for _kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    declare(f"fft_{_kind} fft_{_kind}2 fft_{_kind}n", _fft)
declare("stft", _stft)
declare("istft", lambda call: "... f t -> ... t" if call["length"] is None else "... f t -> ... _")
declare("gradient glu", _along_dims)

# Searches


def _searchsorted(call: Call) -> str:
    is_shared = call["sorted_sequence"].dim() == 1
    return "input=... -> ..." if is_shared else "... s, ... q, sorter=... s -> ... q"


declare("searchsorted", _searchsorted)

# Linear algebra


def _qr(is_full: bool) -> str:
    return "... m n -> ... m m, ... m n" if is_full else "... m n -> ... m m|n, ... m|n n"


def _svd(is_full: bool, transposes: bool) -> str:
    left, right = ("m", "n") if is_full else ("m|n", "m|n")
    return f"... m n -> ... m {left}, ... m|n, ... {f'{right} n' if transposes else f'n {right}'}"


def _has_vectors(matrices: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the right-hand side is a batch of vectors. Torch goes by the shapes, but its ragged sizes may be any."""
    if other.dim() != matrices.dim() - 1:
        return False
    if not isinstance(other, JaggedTensor):
        return other.shape == matrices.shape[:-1]
    if isinstance(matrices, JaggedTensor):
        return matrices._layout.axes[0] == other._layout.axes[0]
    ragged = other._layout.ragged_dims
    return all(dim in ragged or size == matrices.size(dim) for dim, size in enumerate(other.shape))


def _solve(call: Call) -> str | None:
    matrices, other = (call[name] for name in call.parameters[:2])
    is_vector = other.dim() == 1 or _has_vectors(matrices, other)
    if call.name == "linalg_lstsq":
        sides = (
            ("m" if other.dim() == 1 else "... m", "... n", "... _") if is_vector else ("... m k", "... n k", "... k")
        )
        return "... m n, {} -> {}, {}, ..., ... m|n".format(*sides)
    if call.name == "linalg_solve_ex" and matrices.dim() < other.dim() + is_vector:  # `info` would lack the rows
        return None
    result = "... n" if is_vector else "... n k" if call["left"] else "... k n"
    return f"... n n, {'n' if other.dim() == 1 else result} -> {result}, ..."


def _on_one_side(factors: str, call: Call) -> str:
    other = "... n k" if call["left"] else "... k n"
    return f"{factors}, {other} -> {other}"


def _matrix_norm(call: Call) -> str | None:
    rank, dims = call["input"].dim(), call["dim"]
    if dims is None:
        return None
    dims = _dims(call, dims)
    labels = axes(rank, dims)
    kept = ["_" if dim in dims else label for dim, label in enumerate(labels) if call["keepdim"] or dim not in dims]
    return written([labels], kept)


def _lu_unpack(call: Call) -> str | None:
    """Torch does not check the number of pivots, and dense ones cannot suit matrices of several sizes."""
    factors, pivots = call["LU_data"], call["LU_pivots"]
    varies = isinstance(factors, JaggedTensor) and max(factors._layout.ragged_dims) >= factors.dim() - 2
    return (
        None if varies and not isinstance(pivots, JaggedTensor) else "... m n, ... k -> ... m m, ... m m|n, ... m|n n"
    )


def _low_rank(call: Call) -> str | None:
    """The rank is at most the smaller size."""
    return None if call["M"] is not None else _svd(is_full=False, transposes=False)


def _diag_embed(call: Call) -> str:
    rank = call["input"].dim()
    labels = axes(rank, [-1])
    result = labels[:-1]
    for dim in sorted(positive_dim(call[name], rank + 1, call.name) for name in ("dim1", "dim2")):
        result.insert(dim, labels[-1])
    return written([labels], result)


def _diagonal_scatter(call: Call) -> str:
    labels = axes(call["input"].dim(), _dims(call, [call["dim1"], call["dim2"]]))
    return written([labels, [*filter(is_loop, labels), "d"]], labels)


def _renorm(call: Call) -> str:
    rank, (dim,) = call["input"].dim(), _dims(call, call["dim"])
    labels = axes(rank, set(range(rank)) - {dim})
    return written([labels], labels)


declare("diag_embed", _diag_embed)
declare("diagonal_scatter", _diagonal_scatter)
declare("renorm", _renorm)
_SQUARE = "... m n -> ... m n"
declare("tril triu cholesky cholesky_inverse inverse linalg_cholesky linalg_inv", _SQUARE)
declare("matrix_exp matrix_power linalg_matrix_exp linalg_matrix_power", _SQUARE)
declare("linalg_cholesky_ex linalg_inv_ex", "... m n -> ... m n, ...")
declare("det logdet slogdet linalg_det linalg_slogdet linalg_cond", "... m n -> ...")
declare("linalg_matrix_rank", "... m n, tol=..., atol=..., rtol=... -> ...")
declare("pinverse linalg_pinv", "... m n, rcond=..., atol=..., rtol=... -> ... n m")
declare("linalg_eigvals linalg_eigvalsh linalg_svdvals", "... m n -> ... m|n")
declare("linalg_eig linalg_eigh", "... m n -> ... m|n, ... m n")
declare("linalg_svd", lambda call: _svd(call["full_matrices"], transposes=True))
declare("svd", lambda call: _svd(not (call["some"] and call["compute_uv"]), transposes=False))
declare("svd_lowrank pca_lowrank", _low_rank)
declare("linalg_qr", lambda call: _qr(call["mode"] == "complete"))
declare("qr", lambda call: _qr(not call["some"]))
declare("geqrf linalg_lu_factor linalg_ldl_factor", "... m n -> ... m n, ... m|n")
declare("linalg_lu_factor_ex linalg_ldl_factor_ex", "... m n -> ... m n, ... m|n, ...")
declare("linalg_lu", "... m n -> ... m m, ... m m|n, ... m|n n")
declare("lu_unpack", _lu_unpack)
declare("orgqr linalg_householder_product", "... m n, ... k -> ... m n")
declare("ormqr", functools.partial(_on_one_side, "... n r, ... t"))
declare("linalg_solve linalg_solve_ex linalg_lstsq", _solve)
declare("linalg_solve_triangular", functools.partial(_on_one_side, "... n n"))
declare("linalg_lu_solve", functools.partial(_on_one_side, "... n n, ... n"))
declare("linalg_ldl_solve", "... n n, ... n, ... n k -> ... n k")
declare("lu_solve", "... n k, ... n n, ... n -> ... n k")
declare("cholesky_solve", "... n k, ... n n -> ... n k")
declare("triangular_solve", "... n k, ... n n -> ... n k, ... n n")
declare("norm linalg_norm nuclear_norm", _matrix_norm)
declare("linalg_vander", lambda call: "... n -> ... n n" if call["N"] is None else "... n -> ... n _")
