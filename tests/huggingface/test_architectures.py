"""Every class that takes the packed route gives what its rows would alone. The others take the direct one."""

import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import jagged
from jagged.huggingface import unpadded
from jagged.huggingface._architectures import BASE_MODELS, HEADS, Task
from tests.huggingface.models import (
    CLASSES,
    LENGTHS,
    VOCABULARY,
    assert_as_alone,
    assert_close,
    random_ids,
    taking,
    tiny,
)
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
    page = page[page.index("| Positions | Base models |") :].split("\n\n")[0]
    assert {*re.findall(r"`(\w+Model)`", page)} == {*BASE_MODELS}


@pytest.mark.parametrize("name", ["AlbertModel", "OPTForCausalLM"])
def test_another_base_model_takes_the_direct_route(name):
    assert_as_alone(tiny(name), route="direct", input_ids=random_ids())


class Pooled(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.parts, self.calls = nn.ModuleDict({"text": model}), 0

    def forward(self, ids):
        self.calls += 1
        return self.parts.text(ids)[0].mean(1)


def test_a_module_around_a_model_runs_its_own_code_on_the_packed_base():
    model, ids = Pooled(tiny("BertModel")), random_ids()
    with taking("packed"):
        found = unpadded(model)(ids)
    assert model.calls == 1
    assert_close(found, torch.cat([model(row[None]) for row in ids]))
    with pytest.raises(TypeError, match="Linear is no transformers model and holds none"):
        unpadded(nn.Linear(2, 2))


@pytest.mark.parametrize(("path", "route"), [("", "packed"), ("bert", "direct")], ids=["head", "base"])
def test_a_subclass_runs_its_own_forward(path, route):
    model = tiny("BertForMaskedLM")
    module = model.get_submodule(path)
    stock = type(module)
    module.__class__ = subclass = type("Mine", (stock,), {})
    assert_as_alone(model, input_ids=random_ids())
    subclass.forward = lambda self, input_ids, **kwargs: stock.forward(self, input_ids.flip(1), **kwargs)
    assert_as_alone(model, route=route, input_ids=random_ids())


def test_a_class_that_is_patched_after_wrapping_takes_the_direct_route(monkeypatch):
    wrapper, stock = unpadded(tiny("BertForMaskedLM")), transformers.BertModel.forward
    monkeypatch.setattr(transformers.BertModel, "forward", lambda self, ids, **kw: stock(self, ids.flip(1), **kw))
    with taking("direct"):
        wrapper(random_ids())


def test_remote_code_under_a_listed_name_takes_the_direct_route():
    class BertModel(transformers.BertPreTrainedModel):
        def forward(self, input_ids):
            return input_ids.cumsum(1)

    found = unpadded(BertModel(transformers.BertConfig()))(jagged.from_rows([[1, 2], [3]]))
    assert found.tolist() == [[1, 3], [3]]
