"""Losses. In a `joined` case each value is a sample; in the others each row is one."""

import torch

from tests.rules.cases import each

REDUCTIONS = ("none", "mean", "sum")


def under_each_reduction(calls):
    return "; ".join(f"{case.expression[:-1]}, reduction={how!r})" for case in each(calls) for how in REDUCTIONS)


def signs(x):
    return x.detach().sign()


def last_class(x):
    """For each row of scores `[B, j, *F]` and each feature, a class that the row has."""
    return (x.detach() < torch.inf).sum(1) - 1


def steps(x):
    """For `ctc_loss`: the lengths of the rows, and one label in each."""
    return (x.detach()[..., 0] < torch.inf).sum(1), torch.ones(len(x), dtype=torch.int64)


ELEMENTWISE = """
    F.mse_loss(x, y); F.l1_loss(xt, yt, weight=xt.exp()); F.huber_loss(x, d, delta=0.5)
    F.binary_cross_entropy_with_logits(x, y.sigmoid(), v.detach().exp(), pos_weight=m[0].detach().exp())
    F.multilabel_soft_margin_loss(x, y.sigmoid(), v); F.triplet_margin_loss(x, y, d, swap=True)
"""
MORE_ELEMENTWISE = """
    F.mse_loss(d, x, weight=y.exp()); F.mse_loss(x, c.expand_as(x), reduction='sum'); F.l1_loss(x, d)
    F.mse_loss(x.transpose(0, 1), y.transpose(0, 1)); aten.mse_loss.default(x, y, 2); aten.l1_loss(self=x, target=y)
    F.smooth_l1_loss(x, y, beta=0.3); F.huber_loss(input=x, target=y, weight=y.exp()); F.soft_margin_loss(x, signs(y))
    F.binary_cross_entropy(x.sigmoid(), d.detach().sigmoid(), c.detach().exp()); nn.L1Loss()(x, y)
    nn.BCEWithLogitsLoss(pos_weight=v.detach().exp()[:, None])(xt, yt.sigmoid())
    torch.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction=0)
    F.poisson_nll_loss(x, y.detach().exp(), full=True); F.hinge_embedding_loss(x, signs(y), 0.5)
    F.margin_ranking_loss(x, c, signs(y), 0.2); torch.margin_ranking_loss(input1=x, input2=y, target=signs(d))
    F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction='sum'); torch.kl_div(x, y, 0, log_target=True)
    F.triplet_margin_with_distance_loss(x, y, c, distance_function=lambda a, b: (a * b).mean(-1), reduction='none')
    torch.triplet_margin_loss(c, x, d, p=1); F.pairwise_distance(x, c, keepdim=True)
"""
CLASSES = """
    F.cross_entropy(xt, ids, v.detach().exp(), ignore_index=2, label_smoothing=0.1)
    F.cross_entropy(xt, yt.softmax(1), v.detach().exp(), label_smoothing=0.2); F.nll_loss(xt, ids, ignore_index=0)
"""
MORE_CLASSES = """
    nn.CrossEntropyLoss()(xt, ids); F.cross_entropy(xt, d.argmax(-1)); F.cross_entropy(d.mT, ids)
    F.cross_entropy(xt, d.mT.softmax(1)); aten.cross_entropy_loss(xt, ids, None, 2); aten.nll_loss_nd.default(xt, ids)
    F.cross_entropy(x.unflatten(2, (3, 2)).transpose(1, 2), (y[..., :2] > 0).long(), reduction='none')
    F.cross_entropy(x.permute(1, 2, 0), ids.t())
"""
FLATTENED = """
    F.cross_entropy(x.view(-1, 6), ids.view(-1), ignore_index=1); F.l1_loss(x.view(-1, 6), y.view(-1, 6))
    F.cross_entropy(x.flatten(0, 1), ids.flatten(), reduction='none').view(ids.shape)
    F.l1_loss(x.view(-1, 6), y.view(-1, 6), weight=y.view(-1, 6).exp())
    F.kl_div(x.view(-1, 6), y.view(-1, 6).exp(), reduction='batchmean')
    F.multi_margin_loss(x.view(-1, 6), ids.view(-1))
    F.cosine_embedding_loss(x.view(-1, 6), y.view(-1, 6), ids.view(-1) % 2 * 2 - 1)
"""
# The ragged axis holds the classes, or the vector.
ALONG_ROWS = """
    F.cross_entropy(x, y.softmax(1), table[:, 0].detach().exp(), reduction='none', label_smoothing=0.1)
    F.cross_entropy(x[..., 0], d[..., 0].exp(), reduction='none')
    F.multilabel_soft_margin_loss(xt, yt.sigmoid(), reduction='none')
    F.cosine_embedding_loss(x[..., 0], d[..., 1], signs(c[:, 0, 0]), -0.2, reduction='none')
    F.triplet_margin_loss(d.mT, xt, table.T[None], reduction='none', swap=True); F.pairwise_distance(xt, yt, 3)
"""
ONE_CLASS_FOR_EACH_ROW = """
    F.cross_entropy(x[..., 0], last_class(x[..., 0]) // 2, reduction='none')
    F.cross_entropy(x, last_class(x), table[:, 0].detach().exp(), ignore_index=1, reduction='none', label_smoothing=0.3)
    F.nll_loss(x, last_class(x), reduction='none'); aten.nll_loss(x[..., 1], last_class(x[..., 1]), None, 0)
    F.multi_margin_loss(x[..., 0], last_class(x[..., 0]), 2, 0.7, table[:, 0].detach().exp(), reduction='none')
"""

CASES = [
    *each(under_each_reduction(ELEMENTWISE), joined=True),
    *each(under_each_reduction("F.gaussian_nll_loss(x, y, x[..., 0].exp())"), joined=True, reads="data"),
    *each("F.gaussian_nll_loss(x, d, c.exp(), full=True)", joined=True, reads="data"),
    *each(under_each_reduction(CLASSES), joined=True, min_len=1),
    *each(MORE_ELEMENTWISE + "F.gaussian_nll_loss(x, y, 0.5)", joined=True),
    *each(MORE_CLASSES, joined=True),
    *each(FLATTENED, joined=True, min_len=1),
    *each(ALONG_ROWS, min_len=1),
    *each(ONE_CLASS_FOR_EACH_ROW, min_len=1, reads="data"),
    *each(
        "F.ctc_loss(x.log_softmax(2).transpose(0, 1), picks[:1].expand(len(x), 1), *steps(x), reduction='none')",
        min_len=1,
        reads="data",
    ),
]
