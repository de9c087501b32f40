"""An option is one number for all rows, so one that comes from a ragged size raises."""

import pytest
import torch

from jagged import serving
from tests.oracle import DEVICE, random_rows


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda q, starts: serving.apply_rope(q, q, starts, rope_scale=q.size(1)),
        lambda q, starts: serving.apply_rope(q, q, starts, rotary_dim=2 * q.size(1)),
        lambda q, starts: serving.sample(q[:, :, 0, 0], top_k=q.size(1) - 1),
    ],
    ids=["rope_scale", "rotary_dim", "top_k"],
)
def test_the_bound_does_not_stand_for_every_row(call, is_compiled):
    run = torch.compile(call, backend="eager") if is_compiled else call
    try:
        with pytest.raises((TypeError, ValueError), match=r"for each row|from row to row"):
            run(random_rows([2, 3], 1, 8), torch.zeros(2, dtype=torch.int64, device=DEVICE))
    finally:
        torch.compiler.reset()
