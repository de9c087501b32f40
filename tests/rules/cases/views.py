"""Views and reshapes that leave the rows as they are."""

from tests.rules.cases._case import Case, each

CASES = [
    *each("""
        x.unsqueeze(2).expand(-1, -1, 3, -1); x[..., None, 1:5:2].squeeze(2); x[..., -1]; x.narrow(2, 1, 3); xt.mT
        x.broadcast_to(2, *x.shape)
        xt[:, 2]
        x.view(*x.shape[:2], 2, 3).permute(0, 3, 1, 2).contiguous().transpose(1, 2).flatten(2); xt.reshape(*xt.shape)
        x.transpose(0, 1).sin().transpose(0, 1); x[:, :, [4, 0, 0]]
        x.split([1, 5], -1)[1]; xt.chunk(3, 1)[2]
        x.unbind(axis=-1)[3]; x.unfold(2, 3, 2); x.unflatten(-1, (2, 3)).diagonal(0, 2, 3)
        torch.view_as_real(torch.complex(x, y))
        x[:, :][:, 0:]
        (x.view(-1, 6) @ m).view(x.shape)
        x.unsqueeze(1).squeeze(1); x.unflatten(2, (2, 3)).mT.reshape(x.shape)
    """),
    Case("x[..., v > 0]", reads="data"),
    Case("x.reshape(-1).sin().view_as(x)", min_len=1),
    *each("""
        x.split_with_sizes([2, 4], 2), x.tensor_split(4, -1), x.unsafe_split(4, 2), xt.unsafe_chunk(2, 1)
        ids.t().t(); aten._reshape_alias(x, x.shape, x.stride()); aten._neg_view(x) * 1
        x.ravel().cos().reshape_as(x)
    """),
]
