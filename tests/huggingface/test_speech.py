"""Speech models of transformers take jagged waveforms as they are, without `unpadded`."""

import pytest
import torch
import transformers

import jagged
from tests.oracle import DEVICE, random_rows, tensor

TINY = {
    **{"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    **{"conv_dim": (4, 4), "conv_kernel": (10, 3), "conv_stride": (5, 2)},
    **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
}
MODELS = {
    "wav2vec2": {},
    "wav2vec2-conformer": {"position_embeddings_type": "rotary", "conv_depthwise_kernel_size": 3},
}


@pytest.mark.parametrize("kind", MODELS)
def test_logits_and_the_ctc_loss(kind):
    config = transformers.AutoConfig.for_model(kind, **TINY, **MODELS[kind])
    model = transformers.AutoModelForCTC.from_config(config).to(DEVICE, torch.float64).eval()
    audio, labels = random_rows([90, 257, 64]), tensor([[1, 2, -100], [3, 3, 5], [2, -100, -100]])
    found = model(audio, labels=labels)
    alone = [model(row[None], labels=own[None]) for row, own in zip(audio.unbind(), labels, strict=True)]
    assert isinstance(found.logits, jagged.JaggedTensor)
    torch.testing.assert_close(list(found.logits.unbind()), [each.logits[0] for each in alone])
    # The model takes its loss in float32.
    losses = found.loss, sum(each.loss for each in alone)
    grads = [torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True) for loss in losses]
    torch.testing.assert_close(*zip(losses, grads, strict=True), rtol=1e-4, atol=1e-4)
