"""Operators that are spelled in others along the ragged axis."""

from tests.rules.cases._case import Case, each


def occurrences(value, x):
    return (x == value).sum(1)


CASES = [
    *each(
        "torch.trapezoid(x, dim=1); torch.trapz(xt, yt); torch.cumulative_trapezoid(x, dx=0.5, dim=-2)",
        min_len=1,
        reads="lengths",
    ),
    # Among equally frequent values torch chooses differently on each device, so these do not depend on the choice.
    Case("torch.cat([x, c, c], 1).mode(1).values", reads="data"),
    Case("occurrences(torch.mode(ids, keepdim=True).values, ids)", min_len=1, reads="data"),
    *each("x[:, :1].squeeze(1); xt[:, :1, -1:].squeeze((1, 2))", min_len=1, reads="lengths"),
    *each(
        """
        torch.linalg.matrix_norm(x), torch.linalg.matrix_norm(xt, 1, keepdim=True), torch.linalg.norm(x, -inf, (1, 2))
        torch.frobenius_norm(x, (1, 2)), torch.linalg.vector_norm(x=x, dim=1)
        """,
        min_len=1,
    ),
    *each("""
        torch.fft.fftshift(x, (1, 2)), torch.fft.ifftshift(xt, -1)
        torch.hstack([x, z]), torch.column_stack([c, x]), torch.dstack([x[..., 0], y])
        x.flatten(1), torch.stack([x, y], 2).flatten(1, 2)
    """),
    *each("""
        torch.rot90(x, 1, (1, 2)), torch.rot90(xt, -1, (2, 1)), torch.rot90(x, 2, (1, 2)), torch.rot90(x, 4, (1, 2))
        torch.linalg.diagonal(x.unflatten(2, (2, 3)), offset=1)
    """),
    *each("""
        torch.alias_copy(x), torch.transpose_copy(x, 1, 2), torch.permute_copy(x, (0, 2, 1)), torch.unsqueeze_copy(x, 1)
        torch.squeeze_copy(x[..., :1], 2), torch.expand_copy(x[..., :1], (-1, -1, 2)), torch.unfold_copy(x, 2, 3, 2)
        torch.split_copy(x, 4, 2)[1], torch.split_with_sizes_copy(x, [1, 5], 2)[1], torch.unbind_copy(x, 2)[3]
        torch.view_copy(x, (*x.shape[:2], 2, 3)), torch.diagonal_copy(x.unflatten(2, (2, 3)), 0, 2, 3)
        torch.t_copy(x[..., 0]).t()
    """),
    Case("torch.stack([x, y], 2).view(len(x), -1, 6), x.reshape(len(x), -1)", min_len=2),
    Case("torch.vstack([x, z]), torch.row_stack([x, y])", "x + z, x + y"),
    *each("aten._is_any_true(x > 2), aten._is_all_true(x > -2)", joined=True),
]
