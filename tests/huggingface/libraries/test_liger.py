"""A model that Liger-Kernel has patched gives what the model did before, by both routes."""

import os
import sys
from unittest import mock

import pytest
import torch

from jagged.huggingface import DataCollator, unpadded
from tests.huggingface.models import assert_close, gradients, random_ids, taking, tiny
from tests.huggingface.trainers import ROUTES, pad, run, samples, steady, trainer
from tests.oracle import DEVICE

os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # which would take minutes
liger = pytest.importorskip("liger_kernel.transformers.monkey_patch")
pytestmark = pytest.mark.gpu


def step(module, ids, **arguments):
    output = module(ids, labels=ids, use_cache=False, **arguments)
    return output.logits, (output.loss, gradients(module, output.loss))


@pytest.mark.parametrize("route", ["packed", "direct"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Qwen3ForCausalLM", "GemmaForCausalLM", "MixtralForCausalLM"])
@pytest.mark.parametrize("dense_positions", [False, True])
def test_a_patched_model(name, route, dense_positions, monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")  # or the experts multiply in TF32
    model, ids = tiny(name, attn_implementation="sdpa", experts_implementation="eager").train(), random_ids()
    arguments = {"position_ids": torch.arange(16, device=DEVICE)[None, : ids.max_len]} if dense_positions else {}
    logits, expected = step(unpadded(model), ids)
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):
        liger._apply_liger_kernel_to_instance(model)
        module = unpadded(model) if route == "packed" else model
        with taking(route):
            nothing, found = step(module, ids, **arguments)
            assert_close(module.eval()(ids, **arguments).logits.values(), logits.values())
    assert nothing is None
    assert_close(found, expected)


@pytest.mark.parametrize("route", ["packed", "direct"])
def test_a_model_that_is_built_from_patched_classes(route, monkeypatch):
    stock, ids = tiny("LlamaForCausalLM").train(), random_ids()
    _, expected = step(unpadded(stock), ids)
    monkeypatch.setattr(type(stock), "forward", type(stock).forward)
    with mock.patch.dict(vars(sys.modules[type(stock).__module__])):
        liger.apply_liger_kernel_to_llama()
        model = tiny("LlamaForCausalLM").train()
        model.load_state_dict(stock.state_dict())
        with taking(route):
            assert_close(step(unpadded(model) if route == "packed" else model, ids)[1], expected)
        tokens = model.eval().generate(ids, max_new_tokens=3).tolist()
        assert tokens == [model.generate(row[None], max_new_tokens=3)[0].tolist() for row in ids]


@ROUTES
def test_the_trainer_patches_the_model(wrap, tmp_path):
    name, data = "LlamaForCausalLM", samples(lambda ids: {"labels": ids})
    expected = run(trainer(steady(name), pad, data, tmp_path))
    model = wrap(steady(name))
    with mock.patch.dict(vars(sys.modules[type(model).__module__])), taking("packed" if wrap is unpadded else "direct"):
        assert_close(run(trainer(model, DataCollator(), data, tmp_path, use_liger_kernel=True)), expected)
    assert "Liger" in repr(model)
