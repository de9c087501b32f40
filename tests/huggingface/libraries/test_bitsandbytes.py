"""QLoRA and 8-bit LoRA, by both routes, against each row alone."""

import pytest
import torch
import transformers

from jagged.huggingface import unpadded
from tests.huggingface.models import LENGTHS, each_row, gradients, random_ids, taking, tiny
from tests.oracle import DEVICE

pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")

QUANTIZATIONS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 0.0},  # outliers are picked from the whole batch
}


def assert_near(found, expected):
    """The kernels round to half precision, and differ by the number of tokens."""
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize(
    ("name", "route"), [("LlamaForCausalLM", "packed"), ("LlamaForCausalLM", "direct"), ("OPTForCausalLM", "direct")]
)
def test_lora_on_a_quantized_model(name, route, quantization, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "ffn_dim": 128, "head_dim": 16, "initializer_range": 0.1}
    tiny(name, **sizes, dropout=0.0).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(**QUANTIZATIONS[quantization])
    model = getattr(transformers, name).from_pretrained(tmp_path, quantization_config=config, device_map=DEVICE)
    model = peft.prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    model, ids = peft.get_peft_model(model, lora).train(), random_ids()
    module = unpadded(model) if route == "packed" else model

    with taking(route):
        loss = module(ids, labels=ids).loss
    alone = zip(each_row(model, input_ids=ids, labels=ids), LENGTHS, strict=True)
    expected = sum(row.loss * (length - 1) for row, length in alone if length > 1) / (sum(LENGTHS) - len(LENGTHS))
    assert_near(*(torch.cat([x.flatten() for x in gradients(model, each).values()]) for each in (loss, expected)))
    with torch.no_grad():
        logits = module.eval()(ids).logits.values()
        assert_near(logits, torch.cat([row.logits[0] for row in each_row(model, input_ids=ids)]))
