"""PEFT's models take jagged batches as they are, and `unpadded` goes on either side of them."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import jagged
from jagged.huggingface import DataCollator, unpadded
from tests.huggingface.models import assert_close, gradients, random_ids, taking
from tests.huggingface.trainers import ROUTES, SETTINGS, pad, run, samples, steady, texts, tokenizer, trainer
from tests.oracle import DEVICE, tensor

peft = pytest.importorskip("peft")

LORA = {"target_modules": "all-linear", "init_lora_weights": False, "r": 4}
# The route that `unpadded` takes, and the configuration.
METHODS = {
    "LoRA": ("packed", peft.LoraConfig, LORA),
    "DoRA": ("packed", peft.LoraConfig, {**LORA, "use_dora": True}),
    "LoRA on embeddings": ("packed", peft.LoraConfig, {**LORA, "target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": ("packed", peft.LoraConfig, {**LORA, "modules_to_save": ["embed_tokens", "norm"]}),
    "IA3": ("packed", peft.IA3Config, {"init_ia3_weights": False}),
    "VeRA": ("direct", peft.VeraConfig, {"r": 4, "init_weights": False, "target_modules": ["q_proj"]}),
    "prompt tuning": ("packed", peft.PromptTuningConfig, {"num_virtual_tokens": 3}),
    "P-tuning": ("packed", peft.PromptEncoderConfig, {"num_virtual_tokens": 3, "encoder_hidden_size": 8}),
    "prefix tuning": ("direct", peft.PrefixTuningConfig, {"num_virtual_tokens": 3}),
}


def adapted(method, name="LlamaForCausalLM", task="CAUSAL_LM", wrap=lambda model: model):
    _, config, settings = METHODS[method]
    return peft.get_peft_model(wrap(steady(name, max_position_embeddings=32)), config(task_type=task, **settings))


def assert_as_rows(module, model, ids, **arguments):
    found, alone = module(ids, **arguments).logits, [model(row[None]).logits[0] for row in ids]
    assert_close(found.unbind(), alone)
    assert_close(*(gradients(model, sum(row.sin().sum() for row in rows)) for rows in (found.unbind(), alone)))


@ROUTES
@pytest.mark.parametrize("method", METHODS)
def test_a_decoder(method, wrap):
    model, ids = adapted(method), jagged.from_rows([[4, 7, 9, 5], [6], [3, 8, 9, 7, 4, 4]], device=DEVICE)
    with taking(METHODS[method][0] if wrap is unpadded else "direct"):
        assert_as_rows(wrap(model), model, ids, attention_mask=torch.ones_like(ids))
    padded = model(ids.to_dense(), ids.mask().long(), labels=ids.to_dense(-100))
    assert_close(wrap(model)(ids, labels=ids).loss, padded.loss)


@ROUTES
@pytest.mark.parametrize("method", ["LoRA", "prompt tuning", "prefix tuning"])
def test_a_classifier(method, wrap):
    model = adapted(method, "BertForSequenceClassification", "SEQ_CLS").eval()
    assert_as_rows(wrap(model), model, random_ids())


@pytest.mark.parametrize("method", ["LoRA", "prompt tuning"])
def test_adapters_on_a_model_that_is_unpadded_already(method):
    model = adapted(method, wrap=unpadded)
    with taking("packed"):
        assert_as_rows(model, model, random_ids())


@pytest.mark.parametrize("method", ["LoRA", "prompt tuning", "prefix tuning"])
def test_packed_examples_each_get_the_adapter(method):
    model, ids = unpadded(adapted(method)), random_ids([3, 2, 4])
    row, positions = ids.values()[None], ids.positions().values()[None]
    if method == "LoRA":
        assert_close(model(row, position_ids=positions).logits[0], model(ids).logits.values())
    elif method == "prefix tuning":
        assert_close(model(row, position_ids=positions, labels=row).loss, model(ids, labels=ids).loss)
    else:  # its logits have the virtual tokens too
        with pytest.raises(ValueError, match="does not fit packed examples; give each its own row"):
            model(row, position_ids=positions)


def test_activated_lora_is_refused_and_runs_on_each_row():
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[7], **LORA)
    model, ids = (
        peft.get_peft_model(steady("LlamaForCausalLM"), config),
        jagged.from_rows([[4, 7, 9], [7]], device=DEVICE),
    )
    with pytest.raises(NotImplementedError, match="ragged axis"):
        unpadded(model)(ids)
    found = jagged.map_rows(lambda ids: model(ids).logits, ids)
    assert_close(found.unbind(), [model(row[None]).logits[0] for row in ids])


def test_an_adapter_for_each_row():
    model, ids = adapted("LoRA").eval(), random_ids([3, 5, 2])
    names = ["default", "__base__", "default"]
    alone = [model(row[None], adapter_names=[name]).logits[0] for row, name in zip(ids, names, strict=True)]
    assert_close(unpadded(model)(ids, adapter_names=names).logits.unbind(), alone)


def test_the_wrapper_switches_and_merges_adapters():
    model, ids = unpadded(adapted("LoRA")), random_ids()
    assert isinstance(model, peft.PeftModelForCausalLM)
    expected = model(ids).logits.values()
    with model.disable_adapter():
        assert_close(model(ids).logits.values(), steady("LlamaForCausalLM")(ids).logits.values())
    assert_close(model.merge_and_unload()(ids).logits.values(), expected)


@ROUTES
@pytest.mark.parametrize("method", ["LoRA", "prompt tuning"])
def test_the_trainer_saves_the_adapter(method, wrap, tmp_path):
    data = samples(lambda ids: {"labels": ids})
    settings = {"gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 2}
    ours = trainer(wrap(adapted(method)), DataCollator(), data, tmp_path, **settings)
    with taking("packed" if wrap is unpadded else "direct"):
        assert_close(run(ours), run(trainer(adapted(method), pad, data, tmp_path / "padded", **settings)))
    saved = peft.PeftModel.from_pretrained(steady("LlamaForCausalLM"), tmp_path / "checkpoint-2")
    assert_close(saved(tensor([[4, 5]])).logits, ours.model(tensor([[4, 5]])).logits)


def test_the_five_lines_of_the_readme(tmp_path):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    names = {"jagged": jagged, "peft": peft, "transformers": transformers, "tokenizer": tokenizer()}
    names |= {"pretrained": steady("LlamaForCausalLM"), "texts": texts([3, 8, 5, 2]), "questions": texts([4, 1])}
    names |= {"arguments": transformers.TrainingArguments(tmp_path, **SETTINGS)}
    exec(re.search(r"```py\n(.*?)```", readme, re.DOTALL)[1], names)
    model, prompts = names["model"], names["prompts"]
    alone = [model.generate(row[None], max_new_tokens=20)[0, len(row) :].tolist() for row in prompts]
    assert names["answers"].tolist() == alone


@ROUTES
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_beams_with_an_adapter_for_each_row(name, wrap):
    """PEFT takes a model whose `get_encoder()` is not itself for an encoder-decoder."""
    model = peft.get_peft_model(steady(name), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    ids, names, options = random_ids([3, 1]), ["__base__", "default"], {"max_new_tokens": 3, "num_beams": 2}
    found = wrap(model).generate(ids, adapter_names=names, **options)
    for own, row, adapter in zip(found.unbind(), ids.unbind(), names, strict=True):
        assert own.equal(model.generate(row[None], adapter_names=[adapter], **options)[0])
