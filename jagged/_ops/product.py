"""The product of two matrices in each row, any of whose three axes may be ragged.

Its gradients are such products too, with the axes in another order. `jagged_kernels.common.operands` says how a matrix
is stored.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.copy_rows import Runs, copy_runs
from jagged._ops.function import Function
from jagged._ops.library import FLOAT_DTYPES, needs_history, on_saved_backend, ragged, registered, save
from jagged._structure import offsets_cache
from jagged_kernels.common.operands import Pairs, Product, Ragged, empty_result


def _flattened(product: Product) -> tuple[list[torch.Tensor], list[int], str]:
    """In the types of a schema. The form has a letter for each field: absent, ragged, pairs or transposed pairs."""
    sizes: list[int] = []
    offsets, form = [], ""
    for part in product:
        if part is None:
            form += "-"
            continue
        offsets.append(part.offsets)
        if isinstance(part, Ragged):
            sizes += part.total, part.max_len
            form += "r"
        else:
            sizes.append(part.count)
            form += "t" if part.transposed else "p"
    return offsets, sizes, form


def _restored(offsets: Sequence[torch.Tensor], sizes: Sequence[int], form: str) -> Product:
    return Product.restored(offsets, sizes, form, ragged)


@registered(
    "product(Tensor a, Tensor b, Tensor? index, Tensor[] offsets, SymInt[] sizes, str form) -> Tensor",
    lambda a, b, index, *structure: empty_result(a, b, _restored(*structure)),
)
def _product(
    a: torch.Tensor,
    b: torch.Tensor,
    index: torch.Tensor | None,
    offsets: list[torch.Tensor],
    sizes: list[int],
    form: str,
) -> torch.Tensor:
    launchers = launchers_for(a, a.dtype in FLOAT_DTYPES)
    return launchers.product_fwd(a, b, _restored(offsets, sizes, form), index)


class Matrix(NamedTuple):
    """One matrix for each row and group, with its axes if they are ragged."""

    data: torch.Tensor
    lines: Ragged | None = None
    columns: Ragged | None = None
    pairs: Pairs | None = None

    def adjoint(self) -> "Matrix":
        data = self.data.conj() if self.lines or self.columns else self.data.mH
        pairs = self.pairs and self.pairs._replace(transposed=not self.pairs.transposed)
        return Matrix(data, self.columns, self.lines, pairs)


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor, index: torch.Tensor | None, product: Product) -> Any:
        offsets, *ctx.structure = _flattened(product)
        ctx.matrices = b.size(0)
        save(ctx, a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None, index, *offsets)
        return _product(a, b, index, offsets, *ctx.structure)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        a, b, index, *offsets = ctx.saved_tensors
        m, k, n, a_pairs, b_pairs, out_pairs = _restored(offsets, *ctx.structure)
        out, a_grad, b_grad = Matrix(grad, m, n, out_pairs), None, None
        if ctx.needs_input_grad[0]:
            a_grad = _stored_as(a_pairs, out, Matrix(b, k, n, b_pairs).adjoint(), index)
        if ctx.needs_input_grad[1]:
            left = Matrix(a, m, k, a_pairs)
            if index is not None:
                left, out = _merged_by(index, ctx.matrices, left, out)
            b_grad = _stored_as(b_pairs, left.adjoint(), out)
        return a_grad, b_grad, None, None


def _stored_as(pairs: Pairs | None, a: Matrix, b: Matrix, index: torch.Tensor | None = None) -> torch.Tensor:
    """A product whose `pairs` may lie column after column, which is how its transpose lies line after line."""
    if pairs is None or not pairs.transposed:
        return multiply(a, b, pairs, index)
    return multiply(b.adjoint(), a.adjoint(), pairs._replace(transposed=False)).conj()


def _merged_by(index: torch.Tensor, count: int, *matrices: Matrix) -> list[Matrix]:
    """Join the rows that have one index, in their order, into one of `count` rows. Reads nothing.

    A weight's gradient is then one product, with no atomic additions and no matrix for each of the old rows.
    """
    old = matrices[0].lines
    assert old is not None
    chosen, order = index.sort(stable=True)
    starts = old.offsets[:-1]
    offsets = offsets_cache.running_sums(old.offsets.diff().index_select(0, order))
    runs = Runs(old.total, offsets, starts.index_select(0, order))
    back = Runs(old.total, old.offsets, offsets[:-1].scatter(0, order, offsets[:-1]))
    first_rows = torch.searchsorted(chosen, torch.arange(count + 1, device=index.device, dtype=index.dtype))
    merged = ragged(offsets.index_select(0, first_rows), old.total, old.total)
    return [Matrix(copy_runs(matrix.data, runs, back), merged) for matrix in matrices]


def multiply(a: Matrix, b: Matrix, pairs: Pairs | None = None, index: torch.Tensor | None = None) -> torch.Tensor:
    """The data of `a @ b`, which needs `pairs` if both its axes are ragged. The operands have one dtype.

    With `index`, contiguous `[B]`, `b` has no ragged axis and row i meets its matrix `index[i]`.
    """
    product = Product(a.lines, a.columns, b.columns, a.pairs, b.pairs, pairs)
    if needs_history(a.data, b.data):
        return _Product.apply(a.data, b.data, index, product)
    return _product(a.data, b.data, index, *_flattened(product))
