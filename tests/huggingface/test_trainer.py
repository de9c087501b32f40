"""transformers' Trainer does on jagged batches, by both routes, what it does on padded ones."""

import numpy as np
import pytest
import torch
import transformers

from jagged.huggingface import DataCollator, unpadded
from tests.huggingface.models import CLASSES, PAD, assert_close, random_ids, taking
from tests.huggingface.trainers import ROUTES, pad, run, samples, steady, trainer

TASKS = {
    "LlamaForCausalLM": lambda ids: {"labels": ids},
    "GPT2LMHeadModel": lambda ids: {"labels": [-100, *ids[1:]]},  # its weights are tied
    "BertForTokenClassification": lambda ids: {"labels": [token % CLASSES for token in ids]},
    "BertForSequenceClassification": lambda ids: {"label": ids[0] % CLASSES},
    "DistilBertForSequenceClassification": lambda ids: {"labels": [float(ids[0] % 2), 1.0, 0.0]},
    "BertForQuestionAnswering": lambda ids: {"start_positions": 1, "end_positions": len(ids) - 1},
    "T5ForConditionalGeneration": lambda ids: {"labels": ids[:3] + ids[:1]},
}
SETTINGS = {
    "BertForQuestionAnswering": {"num_labels": 2},
    "T5ForConditionalGeneration": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}


def both(name, wrap, folder, **settings):
    data, models = samples(TASKS[name]), [steady(name, **SETTINGS.get(name, {})) for _ in range(2)]
    return (
        trainer(wrap(models[0]), DataCollator(), data, folder, **settings),
        trainer(models[1], pad, data, folder, **settings),
    )


@ROUTES
@pytest.mark.parametrize("name", [name for name in TASKS if "Question" not in name])
def test_steps_with_accumulation(name, wrap, tmp_path):
    assert_close(*map(run, both(name, wrap, tmp_path)))


@ROUTES
def test_spans(wrap, tmp_path):
    """A padded batch would spread each softmax over the padding, so the judge has batches of one row."""
    name, size = "BertForQuestionAnswering", {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    found, _ = both(name, wrap, tmp_path, per_device_eval_batch_size=4)
    _, expected = both(name, wrap, tmp_path, per_device_eval_batch_size=1, **size)
    assert_close(run(found), run(expected))


@ROUTES
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForTokenClassification"])
@pytest.mark.parametrize("option", [{"label_smoothing_factor": 0.2}, {"gradient_checkpointing": True}], ids=str)
def test_options(name, option, wrap, tmp_path):
    found, expected = both(name, wrap, tmp_path, **option)
    with taking("packed" if wrap is unpadded else "direct"):
        assert_close(run(found), run(expected))
    assert found.model.is_gradient_checkpointing == ("gradient_checkpointing" in option)


@ROUTES
def test_mixed_precision(wrap, tmp_path):
    found, expected = both("LlamaForCausalLM", wrap, tmp_path, bf16=True, use_cpu=not torch.cuda.is_available())
    with taking("packed" if wrap is unpadded else "direct"):
        assert run(found)[:2] == pytest.approx(run(expected)[:2], rel=0.02)


@ROUTES
def test_neftune_scales_each_rows_noise_by_its_own_length(wrap, tmp_path):
    ours, _ = both("LlamaForCausalLM", wrap, tmp_path, neftune_noise_alpha=5.0, learning_rate=0.0)
    model, noises = ours.model, []
    embeddings = model.get_input_embeddings()
    model.register_forward_pre_hook(lambda _, args, kwargs: noises.append(kwargs["input_ids"]), with_kwargs=True)
    first = model.model.layers[0]
    first.register_forward_pre_hook(lambda _, args: noises.append(args[0] - embeddings.weight[noises.pop()]))
    ours.train()
    rows = [row for noise in noises for row in noise.unbind()]
    assert len(rows) == 8
    for row in rows:
        assert 0.9 < row.abs().max() * row.numel() ** 0.5 / 5 < 1.001


@ROUTES
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_a_checkpoint_opens_and_resumes(name, wrap, tmp_path):
    whole, _ = both(name, wrap, tmp_path, save_strategy="steps", save_steps=1, optim="adamw_torch", learning_rate=0.01)
    whole.train()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2").to(whole.model.device)
    assert_close(saved.state_dict(), whole.model.state_dict())
    assert (saved.lm_head.weight is saved.get_input_embeddings().weight) == saved.config.tie_word_embeddings

    resumed, _ = both(name, wrap, tmp_path, optim="adamw_torch", learning_rate=0.01)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict())


@ROUTES
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForTokenClassification", "BertForSequenceClassification"])
def test_predictions_and_metrics(name, wrap, tmp_path):
    def accuracy(batch):
        is_real = batch.label_ids != -100
        return {"accuracy": (batch.predictions.argmax(-1) == batch.label_ids)[is_real].mean()}

    found, expected = (each.predict(each.eval_dataset) for each in both(name, wrap, tmp_path, metrics=accuracy))
    np.testing.assert_array_equal(found.label_ids, expected.label_ids)
    is_real = expected.label_ids != -100
    assert_close(found.predictions[is_real], expected.predictions[is_real])
    assert (found.predictions[~is_real] == -100).all()
    assert found.metrics["test_accuracy"] == expected.metrics["test_accuracy"]


@ROUTES
def test_predicting_by_generation(wrap, tmp_path):
    name, results = "T5ForConditionalGeneration", []
    data = samples(lambda ids: {"labels": ids[: len(ids) // 2]})
    arguments = transformers.Seq2SeqTrainingArguments(tmp_path, predict_with_generate=True, generation_max_length=7)
    for around, collator in ((wrap, DataCollator()), (lambda model: model, pad)):
        model = around(steady(name, **SETTINGS[name], tie_word_embeddings=False))
        found = transformers.Seq2SeqTrainer(model, arguments, collator).predict(data)
        results.append((found.predictions, found.label_ids, found.metrics["test_loss"]))
    assert_close(*results)


def test_the_collator_keeps_labels_for_rows_dense_whatever_their_size():
    batch = DataCollator()([{"input_ids": [1, 2], "label": [0.0, 1.0], "text": "a"}] * 2)
    assert type(batch["labels"]) is torch.Tensor and batch["input_ids"].lengths().tolist() == [2, 2]
    assert list(batch) == ["input_ids", "text", "labels"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_collator_drops_anothers_padding(side):
    ids = random_ids([3, 1, 2]).cpu()
    padded = {"input_ids": ids, "labels": ids + 1, "attention_mask": torch.ones_like(ids)}
    padded = {key: x.to_dense(-100 * (key == "labels"), 3, padding_side=side) for key, x in padded.items()}
    batch = DataCollator(lambda _: padded)([])
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == (ids.tolist(), (ids + 1).tolist())

    square = torch.ones(3, 3, dtype=torch.int64)  # the mask's shape, by chance
    for others in ({"labels": square.float()}, {"decoder_input_ids": square}):
        batch = DataCollator(lambda _, others=others: padded | others)([])
        assert all(type(batch[key]) is torch.Tensor for key in {*others, "labels"})


@pytest.mark.parametrize("name", ["labels", "bbox"])
def test_the_collator_leaves_no_field_beside_other_tokens_than_its_own(name):
    """Such as labels that are a copy of the ids, padding and all."""
    ids, mask = torch.tensor([[5, 6, 7], [8, PAD, PAD]]), torch.tensor([[1, 1, 1], [1, 0, 0]])
    padded = {"input_ids": ids, "attention_mask": mask, name: ids if name == "labels" else torch.stack([ids] * 4, 2)}
    assert DataCollator(lambda _: padded)([])[name] is padded[name]
    with pytest.raises(ValueError, match=f"{name} .* pad on the right"):
        DataCollator(lambda _: {key: x.flip(1) for key, x in padded.items()})([])
