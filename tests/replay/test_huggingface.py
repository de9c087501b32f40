"""Models of transformers, bare and unpadded, with their labels and the tokenizer's mask."""

import pytest
import torch

import jagged
from tests.oracle import DEVICE
from tests.replay.batches import STREAM, assert_replays, ids, programs

pytest.importorskip("transformers")
from tests.huggingface.models import CLASSES, VOCABULARY, tiny

LABELS = {
    "GPT2LMHeadModel": lambda tokens: {"labels": tokens, "use_cache": False},
    "LlamaForCausalLM": lambda tokens: {"labels": tokens, "use_cache": False},
    "BertModel": lambda tokens: {"token_type_ids": tokens % 2},
    "BertForMaskedLM": lambda tokens: {"labels": tokens.masked_fill(tokens % 2 == 0, -100)},
    "BertForSequenceClassification": lambda tokens: {"labels": torch.randint(CLASSES, (len(tokens),), device=DEVICE)},
}


@pytest.mark.parametrize(("name", "has_mask"), [(name, name != "BertForMaskedLM") for name in LABELS])
@pytest.mark.parametrize("is_unpadded", [False, True])
def test_a_model_replays(name, is_unpadded, has_mask):
    model = tiny(name, num_hidden_layers=1, attn_implementation="sdpa")

    def make(lengths):
        tokens = ids(lengths, VOCABULARY, 2)
        mask = {"attention_mask": jagged.from_rows([[1] * length for length in lengths]).to(DEVICE)} if has_mask else {}
        return {"input_ids": tokens, **mask, **LABELS[name](tokens)}

    replayer = assert_replays(jagged.huggingface.unpadded(model) if is_unpadded else model, make, stream=STREAM[:2])
    assert programs(replayer) == 1


def test_a_cache_comes_back_whole():
    model = tiny("GPT2LMHeadModel", num_hidden_layers=1, attn_implementation="sdpa")
    fast = jagged.graphed(model)
    for lengths in STREAM[:2]:
        prompt, following = ids(lengths, VOCABULARY, 2), ids([1] * len(lengths), VOCABULARY, 2)
        caches = [each(prompt).past_key_values for each in (fast, model)]
        jagged.testing.assert_close(*(model(following, past_key_values=own).logits for own in caches))
