"""An unchanged model on what `collate` makes of a tokenizer's output. `sweep.py` does this for every architecture."""

import pytest
import torch

import jagged
from jagged._rules.fallback.row_groups import RowGroups
from jagged._sizes import each_row
from jagged._structure.layout import Layout
from tests.huggingface import sweep
from tests.huggingface.sweep import LONG, SHORT, check, run, samples_for
from tests.huggingface.sweep_configs import tiny
from tests.oracle import DEVICE

KINDS = "bert modernbert llama t5 bart longt5 deepseek_v3 deepseek_v32 gpt_oss llama4_text lfm2 t5gemma2".split()


def model_of(name, **settings):
    return tiny(name, **settings).to(DEVICE)


@pytest.mark.parametrize("name", KINDS)
def test_a_model_gives_each_row_its_own(name):
    check(model_of(name), batches=[SHORT])


@pytest.mark.parametrize("name", ["qwen3_5_text", "mamba2"])
def test_a_model_that_works_in_chunks(name):
    check(model_of(name), batches=[LONG, SHORT])


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
def test_each_implementation_of_experts(experts):
    model = model_of("mixtral", experts_implementation=experts)
    check(model, batches=[SHORT])
    samples = samples_for(model, *SHORT)
    expected = run(model, samples, True)[0]
    with torch.no_grad():  # where the tokens are put back in another way
        torch.testing.assert_close(run(model, samples, True)[0].values(), expected.values())


def test_the_router_s_loss_is_that_of_the_padded_batch():
    model = model_of("mixtral", output_router_logits=True)
    batch = {key: x.to(DEVICE) for key, x in jagged.collate(samples_for(model, *SHORT), ragged=True).items()}
    padded = {key: x.to_dense(-100 if key == "labels" else 0) for key, x in batch.items()}
    torch.testing.assert_close(model(**batch).aux_loss, model(**padded).aux_loss)


@pytest.mark.parametrize("name", ["mistral", "modernbert", "falcon"])
def test_the_tokenizer_s_mask_writes_nothing_for_each_pair(name, monkeypatch):
    model, counts, make = model_of(name), set(), Layout.__init__

    def counting(self, rows, ragged, *args, **kwargs):
        counts.add(len(ragged))
        make(self, rows, ragged, *args, **kwargs)

    monkeypatch.setattr(Layout, "__init__", counting)
    run(model, samples_for(model, *SHORT), True)
    assert counts == {1}


@pytest.mark.parametrize("name", ["bert", "mixtral", "mamba2", "qwen3_5_text"])
def test_nothing_runs_once_for_each_length(name, monkeypatch):
    model = model_of(name)
    monkeypatch.setattr(each_row, "for_each_length", None)
    monkeypatch.setattr(RowGroups, "__init__", None)
    assert run(model, samples_for(model, *SHORT), True)[1].isfinite()


@pytest.mark.parametrize("name", ["mistral", "llama", "bert"])
def test_a_mask_with_zeros_is_kept_to(name):
    model = model_of(name)
    samples = samples_for(model, *SHORT)
    samples[1]["attention_mask"][2] = 0
    found = sweep.together(model, sweep.directly, samples, True)
    assert sweep.difference(found, sweep.each_row_alone(model, samples)) is None


@pytest.mark.parametrize("name", ["llama", "deberta-v2", "xlm"])
@torch.no_grad()
def test_unpadded_takes_the_mask_of_a_batch_that_was_padded_on_either_side(name):
    model, ids = model_of(name), jagged.from_rows([[5, 6, 7], [9], [4, 8, 15, 16, 23]], device=DEVICE)
    for mask in (ids.mask().long(), ids.mask().long().flip(1)):
        found = jagged.huggingface.unpadded(model)(ids, attention_mask=mask).logits
        torch.testing.assert_close(found.values(), model(ids).logits.values(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["mamba", "rwkv"])
def test_a_model_that_loops_over_time_points_to_map_rows(name):
    model = model_of(name)
    samples = samples_for(model, *SHORT)
    with pytest.raises(IndexError, match=r"range\(T\).*jagged\.map_rows"):
        run(model, samples, True)
    ids = jagged.collate(samples, ragged=True)["input_ids"].to(DEVICE)
    logits = jagged.map_rows(lambda ids: model(ids).logits, ids)
    jagged.testing.assert_close(logits, [model(row[None]).logits[0] for row in ids.unbind()], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["funnel", "layoutlmv3", "minimax"])
def test_a_model_that_fails_inside_torch_is_given_a_way_out(name):
    """In transformers 5.17 LayoutLMv3 is exact, and Funnel fails at an edit."""
    try:
        check(model_of(name), batches=[SHORT])
    except (RuntimeError, ValueError) as error:
        assert "jagged.map_rows" in str(error) or "clone() it first" in str(error)


def test_a_reentrant_checkpoint_passes_on_the_gradient_of_a_position_bias():
    model, found = model_of("t5", dropout_rate=0.0).train(), []
    for _ in range(2):
        run(model, samples_for(model, *SHORT), True)[1].backward()
        found.append({name: parameter.grad for name, parameter in model.named_parameters()})
        model.zero_grad()
        model.gradient_checkpointing_enable({"use_reentrant": True})
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_the_sweep_fails_for_a_model_that_is_wrong(monkeypatch, capsys):
    def scaled_by_the_bound(name):
        model = tiny(name)
        model.model.norm.register_forward_hook(lambda module, inputs, x: x * (1.0 / x.size(1)))
        return model

    monkeypatch.setattr(sweep, "tiny", scaled_by_the_bound)
    assert sweep.report(["llama"], sweep.directly) == 1
    assert "0 of 1 exact, 0 refused, 1 wrong" in capsys.readouterr().out
