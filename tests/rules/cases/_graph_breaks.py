"""The cases that are not one compiled graph for every batch, by how their expressions start."""

from tests.rules.cases import TABLE
from tests.rules.cases._case import each

_SIZE_DEPENDS_ON_DATA = """
    x[:, :-1, None] -; scores(x, z)[:, :, 1:]; scores(x, z)[1]; scores(x, z).diff; F.ctc_loss
    x[1:3]; x[[2, 0,; x[cut; x.split(2); x[:3]; assigned(x, TAIL; x.index_add(0; x.tensor_split(2, 1); x.chunk(2, 1)
    x[:, table; aten.index(x, [None; assigned(x, x > 0; xt.masked_scatter; x.repeat_interleave(ids; x[ids > 2, 1:]
    x[d > 0]; xt[yt > 0]; ids.nonzero; jagged.keep_where; jagged.slice_rows; jagged.split_rows; jagged.from_row_ids
    ids.unique
"""
# On dense tensors too, torch 2.11 or 2.13 refuses these, compiles them again for each size, or rounds the `item()`.
_TORCH_CANNOT = """
    with_data; copy.deepcopy; torch.equal; x.allclose; x.is_pinned; x.tolist; unrenamed('add; reversed(x)
    x.quantile(0.3, -1); x.nanquantile(0.3, -1); x.take_along_dim(y.argsort(2); x.clone().sgn_; x[ids > 2], x[y > 0]
    torch.dropout_; torch.bernoulli; torch.poisson; aten.hardshrink_backward; batch_first(net; nn.utils.rnn
    F.gaussian_nll_loss(x, y, x[; F.gaussian_nll_loss(x, d; F.binary_cross_entropy(x
    F.cross_entropy(xt, yt.softmax; F.cross_entropy(xt, d.mT.softmax; jagged.from_lengths(v[:1], [1]).item
"""


def _starting_with(starts):
    groups = [[case for case in TABLE if case.expression.startswith(start.expression)] for start in each(starts)]
    assert all(groups), "a listed expression is no longer in the table"
    return [case for group in groups for case in group]


SIZE_DEPENDS_ON_DATA, TORCH_CANNOT = _starting_with(_SIZE_DEPENDS_ON_DATA), _starting_with(_TORCH_CANNOT)
WHOLE = [case for case in TABLE if case not in SIZE_DEPENDS_ON_DATA and case not in TORCH_CANNOT]
