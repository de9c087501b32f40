"""Keep the top of each distribution, and clear the rest."""

import torch

from jagged._ops.serving.sampling import truncate
from jagged.serving._distributions import Setting, distributions
from jagged.serving._operands import entry, like


def _truncate(op: str, x: torch.Tensor, limit: Setting, mode: str) -> torch.Tensor:
    rows = distributions(x, op, "logits" if mode == "logits" else "probs")
    return like(x, truncate(*rows, *rows.setting(limit, op, "top_p" if mode == "top_p" else "top_k"), mode))


@entry()
def top_p_renorm_prob(probs: torch.Tensor, top_p: Setting, eps: float = 1e-6) -> torch.Tensor:
    """Keep the tokens above which lies less than `top_p` of the mass, divided by their sum; the others become 0.

    `probs` is dense `[B, V]` or jagged `[B, j]`, and `top_p` a number or `[B]`. The result has that form, in float32.
    The choice is exact, so `eps` is ignored.

    >>> top_p_renorm_prob(torch.tensor([[0.125, 0.5, 0.125, 0.25]]), 0.75)
    tensor([[0.0000, 0.6667, 0.0000, 0.3333]])
    """
    return _truncate("top_p_renorm_prob", probs, top_p, "top_p")


@entry()
def top_k_renorm_prob(probs: torch.Tensor, top_k: Setting, eps: float = 1e-6) -> torch.Tensor:
    """As `top_p_renorm_prob`, for the `top_k` likeliest tokens and any ties with the last of them.

    A row of at most `top_k` entries, or with fewer positive ones, is not renormalised.

    >>> top_k_renorm_prob(jagged.from_rows([[0.125, 0.5, 0.25, 0.125], [1.0]]), 1).tolist()
    [[0.0, 1.0, 0.0, 0.0], [1.0]]
    """
    return _truncate("top_k_renorm_prob", probs, top_k, "top_k")


@entry()
def top_k_mask_logits(logits: torch.Tensor, top_k: Setting, eps: float = 1e-5) -> torch.Tensor:
    """As `top_k_renorm_prob`, but the kept logits stay as they are, and the others become -inf.

    >>> top_k_mask_logits(torch.tensor([[1.0, 3.0, 2.0, 2.0]]), 2).tolist()
    [[-inf, 3.0, 2.0, 2.0]]
    """
    return _truncate("top_k_mask_logits", logits, top_k, "logits")
