"""Short runs of a Trainer, whose judge is the same run on padded batches."""

import random

import pytest
import tokenizers
import torch
import transformers

from jagged.huggingface import DataCollator, unpadded
from tests.huggingface.models import PAD, VOCABULARY, tiny

pytest.importorskip("accelerate")

ROUTES = pytest.mark.parametrize("wrap", [lambda model: model, unpadded], ids=["direct", "unpadded"])
SETTINGS = {
    **{"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3, "gradient_accumulation_steps": 2},
    **{"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"},
    **{"save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False, "report_to": "none"},
}


def steady(name, **settings):
    """The same model each time, without dropout, whose random numbers would depend on the padding."""
    torch.manual_seed(0)
    defaults = getattr(transformers, name).config_class().to_dict()
    dropouts = {key: 0.0 for key, value in defaults.items() if "drop" in key and isinstance(value, float)}
    return tiny(name, **{**dropouts, "attn_implementation": "sdpa", **settings})


def tokenizer():
    """Its words are `w3` to `w39`."""
    words = ["<unk>", "<pad>", "<eos>", *(f"w{n}" for n in range(3, VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=words[PAD], eos_token="<eos>")


def texts(lengths, seed=0):
    generator = random.Random(seed)
    return [" ".join(f"w{generator.randrange(3, VOCABULARY)}" for _ in range(length)) for length in lengths]


def samples(labels, lengths=(3, 9, 2, 7, 4, 4, 11, 5)):
    """`labels(ids)` gives the other columns."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(PAD + 1, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]
    return [{"input_ids": ids, "attention_mask": [1] * len(ids), **labels(ids)} for ids in rows]


def pad(samples):
    batch = DataCollator()(samples)
    fills = {"input_ids": PAD, "labels": -100}
    return {key: x if type(x) is torch.Tensor else x.to_dense(fills.get(key, 0)) for key, x in batch.items()}


def trainer(model, collator, data, folder, metrics=None, **settings):
    arguments = transformers.TrainingArguments(folder, **SETTINGS | settings)
    return transformers.Trainer(model, arguments, collator, data, data, compute_metrics=metrics)


def run(trainer):
    loss = trainer.train().training_loss
    return loss, trainer.evaluate()["eval_loss"], dict(trainer.model.named_parameters())
