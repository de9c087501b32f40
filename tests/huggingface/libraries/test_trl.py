"""TRL's trainers take the steps, and log the figures, that they do on padded batches."""

import pytest

from jagged.huggingface import DataCollator, unpadded
from tests.huggingface.models import assert_close, random_ids, taking
from tests.huggingface.trainers import ROUTES, SETTINGS, run, steady, texts, tokenizer

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))

COMMON = {**SETTINGS, "bf16": False, "logging_steps": 1}
PROMPTS, GOOD, BAD = texts([2, 5, 1, 3] * 2), texts([4, 1, 6, 2] * 2, 1), texts([1, 3, 2, 7] * 2, 2)
GOOD, BAD = ([f" {text}" for text in answers] for answers in (GOOD, BAD))


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)


def assert_as_padded(build, wrap):
    results = []
    for is_jagged in (True, False):
        trainer = build(wrap if is_jagged else lambda model: model)
        if is_jagged:
            trainer.data_collator = DataCollator(trainer.data_collator)
        with taking("packed" if is_jagged and wrap is unpadded else "direct"):
            result = run(trainer)
        timings = ("runtime", "second", "flos", "time")
        logs = [{k: v for k, v in log.items() if not k.endswith(timings)} for log in trainer.state.log_history]
        results.append((result, logs))
    assert_close(*results)


@ROUTES
@pytest.mark.parametrize("adapter", [lambda: None, lora], ids=["full", "LoRA"])
@pytest.mark.parametrize("settings", [{}, {"loss_type": "dft"}], ids=str)
def test_sft(settings, adapter, wrap, tmp_path):
    data = datasets.Dataset.from_dict({"prompt": PROMPTS, "completion": GOOD})

    def build(wrap):
        model, config = wrap(steady("LlamaForCausalLM")), trl.SFTConfig(tmp_path, **COMMON, **settings)
        return trl.SFTTrainer(model, config, None, data, data, tokenizer(), peft_config=adapter())

    assert_as_padded(build, wrap)


@pytest.mark.gpu
def test_its_kernel_for_log_probabilities():
    ids = random_ids([3, 7, 2])
    logits = steady("LlamaForCausalLM")(ids).logits
    expected = logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    assert_close(trl.trainer.utils.selective_log_softmax(logits, ids).unbind(), expected.unbind())


def test_sft_without_padding_keeps_examples_apart_with_any_attention(tmp_path):
    data, results = datasets.Dataset.from_dict({"prompt": PROMPTS, "completion": GOOD}), []
    for wrap, is_free in ((unpadded, True), (lambda model: model, False)):
        config = trl.SFTConfig(tmp_path, **COMMON, padding_free=is_free, max_length=None)
        with taking("packed" if is_free else "direct"):
            results.append(run(trl.SFTTrainer(wrap(steady("LlamaForCausalLM")), config, None, data, data, tokenizer())))
    assert_close(*results)


@ROUTES
@pytest.mark.parametrize("adapter", [lambda: None, lora], ids=["full", "LoRA"])
@pytest.mark.parametrize("settings", [{}, {"loss_type": ["ipo", "sft"], "ld_alpha": 0.5}], ids=["plain", "mixed"])
def test_dpo(settings, adapter, wrap, tmp_path):
    data = datasets.Dataset.from_dict({"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD})

    def build(wrap):
        reference = None if adapter() else wrap(steady("LlamaForCausalLM", initializer_range=0.1))
        model, config = wrap(steady("LlamaForCausalLM")), trl.DPOConfig(tmp_path, **COMMON, **settings)
        return trl.DPOTrainer(model, reference, config, None, data, data, tokenizer(), peft_config=adapter())

    assert_as_padded(build, wrap)
