"""Every class that `unpadded` accepts gives what its rows would alone. The others are refused."""

import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from jagged.huggingface import unpadded
from jagged.huggingface._architectures import BASE_MODELS, HEADS, Task
from tests.huggingface.models import CLASSES, LENGTHS, VOCABULARY, assert_as_alone, random_ids, tiny
from tests.oracle import DEVICE, tensor


def heads_of(base):
    """The names and tasks of the classes in the base model's module that put a served head on it."""
    cls = getattr(transformers, base)
    for name in importlib.import_module(cls.__module__).__all__:
        for end, task in HEADS.items():
            if name.endswith(end) and getattr(transformers, name).config_class is cls.config_class:
                yield name, task


def labels_for(name, task):
    """The arguments that give a loss, and how much each row counts in it."""
    lengths, rows = torch.tensor(LENGTHS), len(LENGTHS)
    if task is Task.SPAN:
        return {"start_positions": tensor([1, 0, 4, 0, 6]), "end_positions": tensor([4, 0, 9, 1, 6])}, None
    if task is Task.EACH_ROW:
        return {"labels": torch.randint(2, (rows,), device=DEVICE)}, None
    if name in ("BertForPreTraining", "ErnieForPreTraining"):  # their two losses weigh rows differently
        return {}, None
    classes = 2 if name.endswith("PreTraining") else CLASSES if "Token" in name else VOCABULARY
    return {"labels": random_ids(low=0, high=classes)}, lengths - int(task is Task.NEXT_TOKEN)


@pytest.mark.parametrize("base", BASE_MODELS)
def test_a_base_model(base):
    assert_as_alone(tiny(base), input_ids=random_ids([5, 0, 1, 11, 2, 7, 0]), output_hidden_states=True)


@pytest.mark.parametrize("base", BASE_MODELS)
def test_its_heads(base):
    heads = list(heads_of(base))
    assert heads
    for name, task in heads:
        labels, weights = labels_for(name, task)
        is_encoder = hasattr(transformers, base.replace("Model", "ForMaskedLM"))
        settings = {"is_decoder": True} if is_encoder and task is Task.NEXT_TOKEN else {}
        settings |= {"num_labels": 2} if task is Task.SPAN else {}
        print(name)  # shown if it fails
        assert_as_alone(tiny(name, **settings), weights, input_ids=random_ids(), **labels)


def test_the_docs_list_the_base_models():
    page = (Path(__file__).parents[2] / "docs" / "huggingface.md").read_text(encoding="utf-8")
    assert {*re.findall(r"`(\w+Model)`", page)} - {*HEADS} == {*BASE_MODELS}


@pytest.mark.parametrize(
    "name",
    [
        "AlbertModel",  # pools in its own forward
        "BartModel",  # has a decoder too
        "BloomForCausalLM",  # ALiBi
        "DebertaV2Model",  # relative positions
        "Lfm2ForCausalLM",  # convolutions between its attention layers
        "MambaForCausalLM",  # recurrent
        "T5EncoderModel",
    ],
)
def test_another_base_model_is_refused(name):
    cls = getattr(transformers, name)
    with torch.device("meta"):
        model = cls(cls.config_class(num_hidden_layers=1))
    with pytest.raises(NotImplementedError, match=f"cannot serve {name}: .* not known to keep rows apart.*BertModel"):
        unpadded(model)


@pytest.mark.parametrize("name", ["BertForMultipleChoice", "GPT2DoubleHeadsModel"])
def test_another_head_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"cannot serve {name}: its head is not one of .*`base_model`"):
        unpadded(tiny(name))


def test_a_module_around_a_model_is_refused():
    with pytest.raises(
        NotImplementedError, match=r"cannot serve Sequential: it is not one of .* loses prompt and prefix"
    ):
        unpadded(nn.Sequential(tiny("BertModel")))


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.bert], ids=["head", "base"])
def test_a_subclass_is_served_unless_it_has_its_own_forward(part):
    model = tiny("BertForMaskedLM")
    module = part(model)
    module.__class__ = subclass = type("Mine", (type(module),), {})
    assert_as_alone(model, input_ids=random_ids())
    subclass.forward = lambda self, input_ids: input_ids
    with pytest.raises(NotImplementedError, match="Mine has a forward of its own"):
        unpadded(model)


def test_a_class_that_is_patched_after_wrapping_is_refused(monkeypatch):
    wrapper = unpadded(tiny("BertForMaskedLM"))
    monkeypatch.setattr(transformers.BertModel, "forward", lambda self, input_ids: input_ids)
    with pytest.raises(NotImplementedError, match="BertModel has a forward of its own"):
        wrapper(random_ids())


def test_remote_code_under_a_served_name_is_refused():
    class BertModel(transformers.BertPreTrainedModel):
        def forward(self, input_ids):
            return input_ids

    with pytest.raises(NotImplementedError, match="BertModel is not known"):
        unpadded(BertModel(transformers.BertConfig()))
