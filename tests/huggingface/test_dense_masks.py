"""The mask of a padded batch beside jagged ids, in models that build their own masks too."""

import pytest
import torch
from torch import nn

import jagged
from tests.huggingface.sweep_configs import tiny
from tests.oracle import DEVICE

ROWS = [[5, 6, 7, 8, 9], [10, 11], [12, 13, 14]]


@pytest.mark.parametrize("name", ["deberta-v2", "xlm", "bloom", "llama", "bert", "lfm2", "mamba2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_it_hides_no_token(name, side):
    model, ids = tiny(name).to(DEVICE), jagged.from_rows(ROWS, device=DEVICE)
    mask = torch.ones_like(ids).to_dense(padding_side=side)
    outputs = [model(ids, attention_mask=mask)] + ([] if name in ("bloom", "mamba2") else [model(ids, mask)])
    for row, *found in zip(ids.unbind(), *(output[0].unbind() for output in outputs), strict=True):
        torch.testing.assert_close(found, [model(row[None])[0][0]] * len(found), rtol=1e-3, atol=1e-4)


def test_a_recurrent_model_refuses_any_other():
    ids = jagged.from_rows(ROWS, device=DEVICE)
    with pytest.raises(ValueError, match="leave the mask out"):
        tiny("mamba2").to(DEVICE)(ids, attention_mask=ids.mask() & (ids.to_dense() != 6))


def test_dense_models_still_compile_whole_and_apart():
    ids, graphs = torch.tensor(ROWS[:1], device=DEVICE), []
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=2):
        for name in "bert", "distilbert", "gpt2":
            inner = tiny(name).to(DEVICE)
            model = nn.Sequential(inner) if name == "bert" else inner
            compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
            torch.testing.assert_close(compiled(ids)[0], inner(ids)[0])
    assert len(graphs) == 3
