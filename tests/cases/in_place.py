"""Edits in place, also through views."""

from tests.cases._case import each


def edit(tensor, change):
    change(tensor)
    return tensor


CASES = [
    *each("""
        x.clone().mul_(c).add_(y).relu_(); x.clone().div_(d); F.relu(x * 1, inplace=True); x.clone().copy_(table)
        torch.zeros_like(x).addcmul_(y, c); x.clone().masked_fill_(y > 0, 0); x.clone().cumsum_(dim=2); x.clone().sgn_()
        edit(x * 1, lambda t: t[..., 1:3].mul_(y[..., :2])); edit(x * 1, lambda t: t.transpose(1, 2)[:, 0].exp_())
        edit(x * 1, lambda t: t.__setitem__((..., 0), y[..., 1]))
        edit(x * 1, lambda t: t.__setitem__((..., [0, 3]), 2.0))
        edit(torch.ones_like(x), lambda t: t[..., ::2].copy_(c[..., :3])); edit(xt * 1, lambda t: t[:, :2].zero_())
        edit(x * 1, lambda t: t.unflatten(2, (2, 3))[:, :, 1].add_(v[:3]))
        torch.neg(x.detach(), out=torch.empty_like(y))
    """),
]
