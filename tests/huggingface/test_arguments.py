"""What a call takes, and what it says to the rest."""

import importlib
import sys

import pytest
import torch

import jagged
from jagged.huggingface import unpadded
from tests.huggingface.models import VOCABULARY, assert_as_alone, assert_close, gradients, random_ids, taking, tiny
from tests.oracle import DEVICE, tensor


def test_without_transformers_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"jagged\.huggingface needs transformers\. Run `pip install"):
        importlib.reload(jagged.huggingface)


@pytest.mark.parametrize("name", ["BertModel", "BertForMaskedLM", "LlamaForCausalLM"])
def test_a_tuple_is_returned_on_request(name):
    model, ids = tiny(name), random_ids()
    expected, asked = unpadded(model)(ids).to_tuple(), unpadded(model)(ids, return_dict=False)
    model.config.return_dict = False
    for found in (asked, unpadded(model)(ids)):
        assert type(found) is tuple and len(found) == len(expected)
        assert_close(found[0].values(), expected[0].values())


def test_hidden_states_are_recorded_once_however_often_it_runs():
    model = tiny("GPT2LMHeadModel", output_hidden_states=True)
    for _ in range(2):
        assert len(assert_as_alone(model, input_ids=random_ids()).hidden_states) == 3


def test_the_last_logits_of_each_row():
    model, ids = unpadded(tiny("LlamaForCausalLM")), random_ids()
    assert_close(model(ids, logits_to_keep=2).logits.unbind(), model(ids).logits[:, -2:].unbind())
    assert_close(model(ids, logits_to_keep=tensor([0])).logits[:, 0], model(ids).logits[:, 0])


def test_dense_operands_give_each_row_their_first_entries():
    model, ids = unpadded(tiny("GPT2LMHeadModel")), random_ids()
    positions = torch.arange(2, 16, device=DEVICE)[None]
    found = model(ids, labels=ids.to_dense(7), position_ids=positions)
    assert_close(found.loss, model(ids, labels=ids, position_ids=ids.positions() + 2).loss)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "GPT2LMHeadModel", "ElectraForPreTraining"])
def test_rows_of_at_most_one_token(name):
    ids = jagged.from_rows([[4], [], [7]], device=DEVICE)
    assert_as_alone(tiny(name), input_ids=ids)


@pytest.mark.parametrize("name", ["RobertaForMaskedLM", "GPT2LMHeadModel", "MixtralForCausalLM"])
@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_a_batch_without_tokens_gives_every_parameter_a_gradient_of_zero(name, lengths):
    model, ids = tiny(name), jagged.from_lengths(tensor([], dtype=torch.int64), lengths)
    output = unpadded(model)(ids, labels=ids, num_items_in_batch=5)
    assert output.logits.shape == (len(lengths), 0, VOCABULARY)
    output.loss.backward()
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_both_losses_of_berts_pretraining():
    model, ids, order = tiny("BertForPreTraining"), random_ids(), tensor([0, 1, 1, 0, 1])
    found = unpadded(model)(ids, labels=ids, next_sentence_label=order).loss
    expected = model(ids.to_dense(), ids.mask(), labels=ids.to_dense(-100), next_sentence_label=order).loss
    assert_close((found, gradients(model, found)), (expected, gradients(model, expected)))


@pytest.mark.parametrize(("name", "limit"), [("BertModel", 16), ("RobertaModel", 14), ("GPT2Model", 16)])
def test_a_row_must_fit_the_table_of_positions(name, limit):
    model = tiny(name)
    assert_as_alone(model, input_ids=random_ids([2, limit]))
    with pytest.raises(ValueError, match=rf"may have {limit} tokens, .* row 1 has {limit + 1}; .* x\[:, :{limit}\]"):
        unpadded(model)(random_ids([2, limit + 1]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda ids: {"labels": ids.flip(0)}, ValueError, "the input and labels: row 0 has length 5 .* and 7"),
        (lambda ids: {"labels": ids.values()}, ValueError, "labels needs an entry for each token"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    model, ids = unpadded(tiny("LlamaForCausalLM")), random_ids()
    with pytest.raises(error, match=message):
        model(**{"input_ids": ids, **change(ids)})


@pytest.mark.parametrize(
    "change",
    [
        lambda ids: {"input_ids": ids.to_dense(), "attention_mask": ids.mask()},
        lambda ids: {"input_ids": ids.to_dense(), "position_ids": torch.arange(ids.max_len, device=DEVICE)[None]},
        lambda ids: {"attention_mask": ids.positions() != 1},
        lambda ids: {"use_cache": True},
        lambda ids: {"output_attentions": True},
        lambda ids: {"unheard_of": 1},
    ],
    ids=["padded", "dense", "mask", "cache", "attentions", "unknown"],
)
def test_any_other_call_is_the_models_own(change):
    model, ids = tiny("LlamaForCausalLM"), random_ids()
    arguments = {"input_ids": ids, **change(ids)}
    with taking("direct"):
        found = unpadded(model)(**arguments)
    expected = model(**arguments)
    assert found.keys() == expected.keys()
    assert_close(found.logits.unbind(), expected.logits.unbind())


def test_arguments_that_ask_for_nothing_pass():
    model, ids = unpadded(tiny("GPT2Model")), random_ids()
    found = model(ids, use_cache=False, output_attentions=False, past_key_values=None)
    assert_close(found[0].values(), model(ids)[0].values())


@pytest.mark.parametrize("name", ["DistilBertForSequenceClassification", "ModernBertModel", "LlamaForCausalLM"])
def test_token_types_pass_a_model_that_has_no_use_for_them(name):
    """DistilBERT's own tokenizer gives them."""
    assert_as_alone(tiny(name), input_ids=random_ids(), token_type_ids=random_ids(low=0, high=2))


def test_a_classifier_needs_tokens_and_a_label_for_each_row():
    model, ids = unpadded(tiny("BertForSequenceClassification")), random_ids([2, 0, 1])
    with pytest.raises(ValueError, match="needs a token in every row, but row 1 is empty"):
        model(ids)
    with pytest.raises(ValueError, match="takes labels for each row, so it must not be jagged"):
        model(ids, labels=ids)
