"""The ways in which rows laid end to end give wrong numbers without an error."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jagged
from jagged.huggingface import unpadded
from tests.huggingface.models import LENGTHS, PAD, WIDTH, assert_as_alone, assert_close, each_row, random_ids, tiny
from tests.oracle import DEVICE, tensor

FAMILIES = ["BertModel", "RobertaModel", "GPT2Model", "LlamaModel"]


def rows_of(*rows):
    return jagged.from_rows(rows, device=DEVICE)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_the_cache_that_is_on_by_default_is_not_made(name):
    model = tiny(name)
    assert model.config.use_cache
    assert assert_as_alone(model, input_ids=random_ids()).keys() == {"logits"}


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "LlamaModel"])
@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_decoding_needs_the_cache_to_be_asked_for(name):
    model, ids, last = unpadded(tiny(name)), random_ids([3, 5]), random_ids([1, 1])
    with pytest.raises(AttributeError, match="pass use_cache=True"):
        model(last, past_key_values=model(ids).past_key_values)
    found = model(last, past_key_values=model(ids, use_cache=True).past_key_values)[0]
    assert_close(found[:, 0], model(torch.cat([ids, last], 1))[0][:, -1])
    labels = {} if name == "LlamaModel" else {"labels": ids}
    for output in (model(ids, **labels), model.train()(ids)):  # a model that is built from a config is training
        with pytest.raises(AttributeError, match="pass use_cache=True"):
            model(last, past_key_values=output.past_key_values)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_mask_of_ones_does_not_join_the_rows(name):
    model, ids = tiny(name), random_ids()
    expected = assert_as_alone(model, input_ids=ids, attention_mask=torch.ones_like(ids))[0].values()
    for mask in (ids.mask(), torch.ones(ids.shape, device=DEVICE)):
        assert_close(unpadded(model)(ids, attention_mask=mask)[0].values(), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_equal_rows_give_equal_results(name):
    first, _, again = unpadded(tiny(name))(rows_of([4, 8, 15], [16, 23], [4, 8, 15])).last_hidden_state.unbind()
    assert_close(again, first)


@pytest.mark.parametrize("name", ["BertModel", "RobertaModel"])
def test_positions_restart_and_roberta_skips_pad_tokens(name):
    assert_as_alone(tiny(name), input_ids=rows_of([4, PAD, 15], [16, 23]))


@pytest.mark.parametrize("name", FAMILIES)
def test_embeddings_in_the_place_of_ids(name):
    model = tiny(name)
    embeds = jagged.from_lengths(torch.randn(sum(LENGTHS), WIDTH, device=DEVICE), LENGTHS).requires_grad_()
    assert_as_alone(model, inputs_embeds=embeds)
    found = unpadded(model)(inputs_embeds=embeds)[0].values()
    expected = torch.cat([row[0][0] for row in each_row(model, inputs_embeds=embeds)])
    assert_close(*(torch.autograd.grad(x[:, 0].sum(), embeds)[0].values() for x in (found, expected)))


@pytest.mark.parametrize("name", FAMILIES)
def test_given_positions_and_token_types(name):
    ids = random_ids()
    types = {} if name == "LlamaModel" else {"token_type_ids": random_ids(low=0, high=2)}
    # Without a mask transformers takes a jump in the positions for the start of another sequence.
    positions, mask = random_ids(low=2, high=16), torch.ones_like(ids)
    assert_as_alone(tiny(name), input_ids=ids, position_ids=positions, attention_mask=mask, **types)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_a_first_label_is_not_predicted_from_the_row_before(name):
    model, ids = unpadded(tiny(name)), rows_of([4, 8, 15], [], [16], [23, 5])
    output = model(ids, labels=ids)
    assert_close(output.loss, F.cross_entropy(output.logits.values()[[0, 1, 4]], tensor([8, 15, 5])))
    assert_close(model(ids, labels=ids, num_items_in_batch=12).loss, output.loss * 3 / 12)
    shifted = rows_of([-100, 3, 7], [], [9], [-100, -100])
    expected = F.cross_entropy(output.logits.values()[1:4], tensor([3, 7, 9]))
    assert_close(model(ids, labels=ids, shift_labels=shifted).loss, expected)


def test_a_loss_of_the_users_own_shifts_within_rows():
    model, ids = tiny("LlamaForCausalLM"), random_ids([5, 2, 7])
    model.loss_function = lambda logits, labels, **_: F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
    assert_as_alone(model, torch.tensor([4, 1, 6]), input_ids=ids, labels=ids)


@pytest.mark.parametrize("name", ["MistralModel", "Qwen2Model", "Gemma2Model", "Gemma3TextModel", "ModernBertModel"])
def test_a_sliding_window_hides_distant_tokens(name):
    settings = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]} if name != "MistralModel" else {}
    model = tiny(name, **{"num_hidden_layers": 1, **settings})
    ids = rows_of([9, 9], [2, 5, 6, 7, 8, 9], [3, 5, 6, 7, 8, 9])
    _, one, other = assert_as_alone(model, input_ids=ids).last_hidden_state.unbind()
    sees_the_first = ((one - other).abs().amax(1) > 1e-4).tolist()
    assert sees_the_first == [True, True, True, name == "ModernBertModel", False, False]


@pytest.mark.parametrize("longest", [2, 3, 4])
def test_rows_around_the_size_of_the_window(longest):
    assert_as_alone(tiny("MistralModel"), input_ids=rows_of([4, 5], list(range(2, 2 + longest))))


def test_the_pooler_gives_a_row_for_each_row():
    model = tiny("BertModel")
    output = unpadded(model)(random_ids([3, 0, 2]))
    expected = model.pooler(output.last_hidden_state.values()[[0, 3], None])
    assert_close(output.pooler_output, torch.stack([expected[0], torch.zeros_like(expected[0]), expected[1]]))


@pytest.mark.parametrize("name", ["GPT2ForSequenceClassification", "LlamaForSequenceClassification"])
@pytest.mark.parametrize("pad", [PAD, None])
def test_a_decoder_classifies_by_the_last_real_token_of_each_row(name, pad):
    model = tiny(name, pad_token_id=pad)
    assert_as_alone(model, input_ids=rows_of([4, 8, PAD], [PAD], [5, PAD, 6, 7]), labels=tensor([0, 2, 1]))
    assert model.config.pad_token_id == pad


@pytest.mark.parametrize("name", ["BertForQuestionAnswering", "LlamaForQuestionAnswering"])
def test_an_answer_beyond_its_row_is_ignored(name):
    spans = {"start_positions": tensor([1, 2, 3]), "end_positions": tensor([2, 4, 5])}
    assert_as_alone(tiny(name, num_labels=2), torch.tensor([1, 0, 1]), input_ids=random_ids([4, 2, 6]), **spans)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ModernBertForSequenceClassification", {"classifier_pooling": "mean"}),
        ("GPT2Model", {"scale_attn_weights": False}),
        ("GPT2Model", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
        ("GPTBigCodeModel", {"multi_query": False}),
        ("ErnieModel", {"use_task_id": True}),
        ("LlamaForCausalLM", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
        ("LlamaModel", {"is_causal": False}),
        ("LlamaModel", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        (
            "LlamaModel",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4}},
        ),
        ("Gemma2ForCausalLM", {"attn_logit_softcapping": None, "final_logit_softcapping": 0.5}),
        ("Gemma3TextModel", {"use_bidirectional_attention": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_options_of_a_model(name, settings):
    assert_as_alone(tiny(name, **copy.deepcopy(settings)), input_ids=random_ids())


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 2.0}


@pytest.mark.parametrize(
    ("name", "settings", "limit"),
    [
        ("LlamaModel", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 15),
        ("Phi3Model", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 8}, 8),
    ],
    ids=["dynamic", "longrope"],
)
def test_rope_that_follows_the_length_is_served_until_it_changes(name, settings, limit):
    model, ids = tiny(name, **copy.deepcopy(settings)), random_ids([3, limit, 6])
    model(random_ids([30]).to_dense())  # leaves other frequencies behind
    assert_as_alone(model, input_ids=ids)
    with pytest.raises(ValueError, match=f"may have {limit} tokens, as .* RoPE .* row 1 has {limit + 1}"):
        unpadded(model)(random_ids([3, limit + 1]))
    assert_as_alone(model, input_ids=ids, position_ids=ids.positions())
    with pytest.raises(ValueError, match=f"position_ids must be below {limit}"):
        unpadded(model)(ids, position_ids=ids.positions() + 1)


def test_rows_that_all_take_the_long_rope_go_the_direct_route():
    model = tiny("Phi3Model", rope_parameters={**LONGROPE}, original_max_position_embeddings=8)
    assert_as_alone(model, route="direct", input_ids=random_ids([9, 14, 11]))


def test_an_unknown_rope_takes_the_direct_route():
    model = tiny("LlamaModel")
    model.config.rope_parameters["rope_type"] = "mine"
    assert_as_alone(model, route="direct", input_ids=random_ids())


def test_experts_are_balanced_over_the_real_tokens_of_the_batch():
    model, ids = tiny("MixtralForCausalLM", output_router_logits=True), random_ids()
    output = unpadded(model)(ids, labels=ids)
    padded = model(ids.to_dense(), attention_mask=ids.mask(), labels=ids.to_dense(-100))
    assert_close((output.loss, output.aux_loss), (padded.loss, padded.aux_loss))
    assert_close(output.router_logits, tuple(x[ids.mask().flatten()] for x in padded.router_logits))


class Smoothed(nn.Module):
    """An adapter that mixes neighbouring tokens."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.mix = inner, nn.Conv1d(WIDTH, WIDTH, 3, padding=1, device=DEVICE)

    def forward(self, x):
        return self.inner(x) + self.mix(x.transpose(1, 2)).transpose(1, 2)


class MeanPooler(nn.Module):
    def forward(self, x):
        return x.mean(1)


def test_modules_that_were_added_are_given_the_rows(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = tiny("BertModel")
    first, second = (layer.attention.self for layer in model.encoder.layer)
    first.query, model.pooler = Smoothed(first.query), MeanPooler()
    second.key.forward = lambda x: nn.Linear.forward(second.key, x).cumsum(1)
    assert_as_alone(model, route="direct", input_ids=random_ids())


@pytest.mark.parametrize("declare", [lambda module: module, jagged.tokenwise], ids=["unknown", "token-wise"])
def test_a_module_that_is_declared_tokenwise_keeps_the_packed_route(declare):
    model = tiny("LlamaModel")
    model.layers[0].mlp = declare(nn.Sequential(model.layers[0].mlp, nn.Softplus()))
    assert_as_alone(model, route="packed" if declare is jagged.tokenwise else "direct", input_ids=random_ids())


def test_a_pooler_that_was_taken_out():
    model = tiny("BertModel")
    model.pooler = nn.Identity()
    assert_as_alone(model, route="direct", input_ids=random_ids())


def test_a_parametrized_weight_leaves_the_route():
    model = tiny("BertModel")
    nn.utils.parametrizations.weight_norm(model.encoder.layer[0].attention.self.value)
    assert_as_alone(model, input_ids=random_ids())


@pytest.mark.parametrize("path", ["", "model", "model.layers.0", "model.layers.0.self_attn", "model.norm"])
def test_a_forward_that_a_device_map_would_replace(path):
    model = tiny("LlamaForCausalLM")
    module = model.get_submodule(path)
    module.forward = functools.partial(module.forward)
    assert_as_alone(model, route="direct", input_ids=random_ids())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_mask": 1.0}, "its attention takes head_mask"),
        ({"attention_mask": None}, "does not pass on the model's attention mask"),
        ({"is_causal": False}, "disagrees with the model's mask"),
    ],
)
def test_attention_refuses_what_it_does_not_understand(change, message, monkeypatch):
    """As a later release of transformers might ask of it."""
    model = tiny("LlamaModel")
    cls = type(model.layers[0].self_attn)
    stock = cls.forward
    monkeypatch.setattr(cls, "forward", functools.wraps(stock)(lambda self, **kwargs: stock(self, **kwargs | change)))
    with pytest.raises(NotImplementedError, match=message):
        unpadded(model)(random_ids())
