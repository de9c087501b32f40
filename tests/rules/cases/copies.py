"""Joining, copying and comparing whole tensors."""

import copy  # noqa: F401 (an expression uses it)

from tests.rules.cases._case import Case, each


def with_data(tensor, data):
    tensor.data = data
    return tensor


CASES = [
    *each("""
        torch.cat([x, y], -1); torch.cat([x, z], 1); torch.concat([c, x, c, z], 1); torch.concatenate([xt, yt], axis=2)
        torch.stack([x, y, d], 2); x.detach(), x.float(), x.double(), torch.zeros_like(x), torch.ones_like(x)
        x.to(torch.float32), x.clone(), xt.contiguous(); (x * 1).detach_()
        with_data(x.detach(), y.detach()); copy.deepcopy(x.detach())
        x.unflatten(2, (2, 3)).contiguous(memory_format=torch.channels_last)
        xt.unflatten(1, (1, 2, 3)).clone(memory_format=torch.channels_last_3d).flatten(1, 2)
        torch.full_like(x, 2.0), torch.rand_like(x) < 1, torch.randn_like(x) < inf, torch.randint_like(ids, 7, 8)
    """),
    Case("x.detach().half(), x.detach().bfloat16()"),
    Case("torch.cat([x, z, y])", "[*x, *z, *y]"),
    Case("torch.cat([c, x])", "[*c, *x]"),
    *each("x.new_zeros(2), x.new_ones(2), x.new_full((2,), 3.0), x.new_empty(2).fill_(4.0)", joined=True),
    *each("torch.equal(x, x * 1); torch.equal(x, y); x.allclose(x + 1e-10); x.allclose(y)", joined=True, reads="data"),
    Case("x.cpu()", joined=True, reads="data"),
    Case(
        "x.is_pinned(), x.is_shared(), jagged.from_rows([[1]]).share_memory_().is_shared()",
        "False, x[0].is_shared(), True",
    ),
    Case("jagged.from_lengths(v[:1], [1]).item()", "v[0].item()", reads="data"),
    Case("jagged.from_lengths(v[:1].float(), [1]).item()", "v[0].float().item()", reads="data"),
    Case("x.tolist()", "[row.tolist() for row in x]", reads="data"),
]
