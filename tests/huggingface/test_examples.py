"""Several examples packed into one row. Each must get what it gets in a row of its own."""

import types

import pytest
import torch
import torch.nn.functional as F
from transformers import DataCollatorWithFlattening

import jagged
from jagged.huggingface import unpadded
from tests.huggingface.models import assert_as_alone, assert_close, gradients, random_ids, taking, tiny
from tests.oracle import DEVICE, tensor

EXAMPLES, ROWS = [5, 1, 4, 2, 6], [10, 0, 2, 6]


def packed(x):
    return jagged.from_lengths(x.values(), ROWS)


def assert_same_step(model, found, expected):
    assert_close(found.logits.flatten(0, 1), expected.logits.values())
    assert_close(*((output.loss, gradients(model, output.loss)) for output in (found, expected)))


@pytest.mark.parametrize(
    "name",
    ["GPT2LMHeadModel", "MistralForCausalLM", "Gemma2ForCausalLM", "RobertaForMaskedLM", "ModernBertForMaskedLM"],
)
@pytest.mark.parametrize("mark", ["position_ids", "cu_seq_lens"])
def test_packed_examples_stay_apart(name, mark):
    model, ids = tiny(name), random_ids(EXAMPLES)
    marks = {"cu_seq_lens_q": ids.offsets(), "cu_seq_lens_k": ids.offsets()}
    if mark == "position_ids":
        marks = {mark: packed(ids.positions() + (2 if "Roberta" in name else 0))}
    found = unpadded(model)(packed(ids), labels=packed(ids), **marks)
    assert found.logits.lengths().tolist() == ROWS
    assert_same_step(model, found, unpadded(model)(ids, labels=ids))


@pytest.mark.parametrize("positions", [[0, 1, 0, 1, 2], [3, 4, 0, 1, 0], [0, 1, 5, 6, 6]], ids=str)
def test_a_decoder_splits_where_transformers_does(positions):
    model, ids, positions = tiny("LlamaModel"), random_ids([5, 5]), tensor([positions])
    expected = model(ids.to_dense(length=5), position_ids=positions, use_cache=False)[0]
    ids = jagged.from_lengths(ids.values(), [5, 5])
    assert_close(unpadded(model)(ids, position_ids=positions)[0].to_dense(), expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"return_flash_attn_kwargs": True}, {"return_flash_attn_kwargs": True, "return_position_ids": False}],
    ids=["positions", "both", "boundaries"],
)
def test_a_batch_from_the_flattening_collator(options):
    model, ids = tiny("LlamaForCausalLM"), random_ids(EXAMPLES)
    batch = DataCollatorWithFlattening(**options)([{"input_ids": row} for row in ids.tolist()])
    batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
    found = unpadded(model)(**batch)
    assert type(found.logits) is torch.Tensor
    assert_same_step(model, found, unpadded(model)(ids, labels=ids))


@pytest.mark.parametrize("name", ["OPTForCausalLM", "AlbertForMaskedLM"])
def test_the_direct_route_keeps_them_apart_too(name):
    model, ids = tiny(name), random_ids(EXAMPLES)
    with taking("direct"):
        found = unpadded(model)(packed(ids), labels=packed(ids), position_ids=packed(ids.positions()))
    assert found.logits.lengths().tolist() == ROWS
    assert_same_step(model, found, model(ids, labels=ids))


@pytest.mark.parametrize("option", [{"use_cache": True}, {"logits_to_keep": 1}, {"style": torch.ones(1, 9)}])
def test_what_goes_by_rows_is_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} goes by rows, but a row holds several"):
        unpadded(tiny("LlamaForCausalLM"))(random_ids([4]), position_ids=tensor([[0, 1, 0, 1, 2]]), **option)


def test_a_librarys_own_forward_on_a_dense_row():
    model, ids = tiny("LlamaForCausalLM"), random_ids(EXAMPLES)
    expected = model(ids, labels=ids).loss

    def forward(self, input_ids, labels, **arguments):
        logits = self.lm_head(self.model(input_ids, **arguments)[0])[:, :-1]
        return logits, F.cross_entropy(logits[0], labels[0, 1:])

    model.forward, row = types.MethodType(forward, model), ids.values()[None]
    with taking("packed"):
        assert_close(unpadded(model)(row, labels=row, position_ids=ids.positions().values()[None])[1], expected)


def test_hooks_and_a_loss_of_the_users_own_keep_to_the_examples():
    model, ids = tiny("LlamaForCausalLM"), random_ids(EXAMPLES)
    model.loss_function = lambda logits, labels, **_: F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
    model.model.norm.register_forward_hook(lambda module, args, output: output.cumsum(1))
    found = unpadded(model)(packed(ids), labels=packed(ids), position_ids=packed(ids.positions()))
    assert_same_step(model, found, unpadded(model)(ids, labels=ids))


def test_restarts_beside_a_mask_are_refused_and_both_ways_out_work():
    model, ids, positions = tiny("LlamaModel"), random_ids([4]), jagged.from_rows([[0, 1, 0, 1]], device=DEVICE)
    dense = {"input_ids": ids.values()[None], "position_ids": positions.values()[None], "use_cache": False}
    with pytest.raises(ValueError, match=r"Leave the mask out .* as both cu_seq_lens_q and cu_seq_lens_k"):
        unpadded(model)(ids, position_ids=positions, attention_mask=torch.ones_like(ids))
    assert_close(unpadded(model)(ids, position_ids=positions)[0][0], model(**dense)[0][0])
    joined = unpadded(model)(ids, position_ids=positions, cu_seq_lens_q=ids.offsets(), cu_seq_lens_k=ids.offsets())
    assert_close(joined[0][0], model(**dense, attention_mask=tensor([[1] * 4]))[0][0])


def test_jumps_in_an_encoder_are_refused_and_both_ways_out_work():
    model, ids, positions = tiny("BertModel"), random_ids([4]), jagged.from_rows([[0, 1, 5, 6]], device=DEVICE)
    with pytest.raises(ValueError, match=r"position_ids jump .*from_position_ids.*ones_like\(position_ids\)"):
        unpadded(model)(ids, position_ids=positions)
    assert_as_alone(model, input_ids=ids, position_ids=positions, attention_mask=torch.ones_like(positions))
    ids, positions = (jagged.from_position_ids(x, positions) for x in (ids, positions))
    assert assert_as_alone(model, input_ids=ids, position_ids=positions)[0].lengths().tolist() == [2, 2]


@pytest.mark.parametrize("name", ["LlamaForSequenceClassification", "BertForQuestionAnswering"])
def test_a_head_that_predicts_for_each_row_needs_a_row_for_each_example(name):
    model, ids, positions = tiny(name, num_labels=2), random_ids([4]), tensor([[0, 1, 0, 1, 2]])
    with pytest.raises(ValueError, match=r"several packed examples; .*from_position_ids\(input_ids, position_ids\)"):
        unpadded(model)(ids, position_ids=positions)
    examples = jagged.from_position_ids(ids, positions)
    assert examples.lengths().tolist() == [2, 2]
    assert_as_alone(model, input_ids=examples)


@pytest.mark.parametrize(
    ("queries", "keys", "message"),
    [
        ([0, 2, 4], [0, 1, 4], "must be equal"),
        ([0, 4], None, "must be equal"),
        ([0, 3], [0, 3], "whole batch's tokens"),
    ],
)
def test_bad_boundaries(queries, keys, message):
    with pytest.raises(ValueError, match=message):
        unpadded(tiny("LlamaModel"))(
            random_ids([4]), cu_seq_lens_q=tensor(queries), cu_seq_lens_k=keys and tensor(keys)
        )
