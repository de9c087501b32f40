"""Real weights on real text."""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import jagged
from jagged.huggingface import unpadded
from tests.huggingface.hub import require_model
from tests.huggingface.models import assert_as_alone
from tests.oracle import DEVICE

SENTENCES = [
    "The cat slept.",
    "Interest rates rose again in March, and the bank expects them to stay high until the end of the year.",
    "A kitten was having a nap on the sofa.",
]


def load(auto_class, name):
    """The model, and what its tokenizer makes of the sentences."""
    require_model(name)
    encoded = AutoTokenizer.from_pretrained(name)(SENTENCES)
    inputs = {key: jagged.from_rows(rows, device=DEVICE) for key, rows in encoded.items()}
    return auto_class.from_pretrained(name).to(DEVICE), inputs


def test_minilm():
    model, inputs = load(AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    cat, rates, kitten = F.normalize(assert_as_alone(model, **inputs).last_hidden_state.mean(1))
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates


def test_distilgpt2():
    model, inputs = load(AutoModelForCausalLM, "distilbert/distilgpt2")
    model.transformer.wte.requires_grad_(False)  # half of the weights, and of this test's time
    ids = inputs["input_ids"]
    loss = assert_as_alone(model, ids.lengths() - 1, **inputs, labels=ids).loss
    with torch.no_grad():
        assert loss < 6 < unpadded(model)(ids.flip(1), labels=ids.flip(1)).loss
