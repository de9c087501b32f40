"""`generate` from ragged prompts, judged by the model itself on each row alone."""

import functools
import subprocess
import sys
import types

import pytest
import torch

import jagged
from jagged._rules.nn import attention
from jagged._sizes import each_row
from tests.oracle import DEVICE

transformers = pytest.importorskip("transformers")

from jagged._transformers import patches  # noqa: E402
from tests.huggingface.hub import require_model  # noqa: E402
from tests.huggingface.models import PAD, TOLERANCE, VOCABULARY, random_ids, tiny  # noqa: E402

LENGTHS = [5, 1, 9, 2]  # on both sides of the window, and of an n-gram
EOS = [3, 7, 11, 17, 23, 29]  # enough that rows stop at different steps
SCORES = {"return_dict_in_generate": True, "output_scores": True}
CACHE = "cache" if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
_SETTINGS = {
    "T5ForConditionalGeneration": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": PAD},
    "BartForConditionalGeneration": {
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 48),
        **{"decoder_layers": 1, "decoder_attention_heads": 4, "init_std": 0.3, "forced_eos_token_id": None},
    },
    "Gemma2ForCausalLM": {"attn_implementation": "eager"},
    "BloomForCausalLM": {"attn_implementation": "eager"},
    "Lfm2ForCausalLM": {"layer_types": ["conv", "full_attention"]},
    "Mamba2ForCausalLM": {
        "attn_implementation": "eager",
        "num_heads": 8,
        "n_groups": 1,
        "state_size": 4,
        "chunk_size": 4,
    },
}


@functools.cache
def model_of(name="LlamaForCausalLM", **settings):
    torch.manual_seed(0)
    window = {"sliding_window": 4} if name.startswith(("Mistral", "Gemma")) else {}
    return tiny(name, **{"attn_implementation": "sdpa", **window, **_SETTINGS.get(name, {}), **settings})


def prompts(lengths=LENGTHS, **options):
    torch.manual_seed(1)
    return random_ids(lengths, **options)


def without_padding(tokens, start):
    tokens = tokens.tolist()
    ends = [place + 1 for place in range(start, len(tokens)) if tokens[place] in EOS]
    return tokens[: min(ends, default=None)]


def assert_as_alone(model, x, name="input_ids", **options):
    """The tokens, and the scores at each step, which show a fault that happens to leave the best token."""
    options |= SCORES
    output = model.generate(**{name: x}, **options)
    copies, beams = options.get("num_return_sequences", 1), options.get("num_beams", 1)
    assert len(output.sequences) == len(x) * copies
    for place, row in enumerate(x.unbind()):
        alone = model.generate(**{name: row[None]}, **options)
        for own, expected in zip(output.sequences[place * copies :][:copies], alone.sequences, strict=True):
            if "eos_token_id" in options and (copies > 1 or model.config.is_encoder_decoder):
                start = 1 if model.config.is_encoder_decoder else len(row)
                own = own if not model.config.is_encoder_decoder else torch.tensor(without_padding(own, start))
                expected = torch.tensor(without_padding(expected, start))
            assert own.tolist() == expected.tolist()
        if beams > 1:
            scores = output.sequences_scores[place * copies :][:copies]
            torch.testing.assert_close(scores, alone.sequences_scores, **TOLERANCE)
        else:
            scores = torch.stack(output.scores[: len(alone.scores)])[:, place]
            torch.testing.assert_close(scores, torch.cat(alone.scores), **TOLERANCE)
    return output


DECODERS = "LlamaForCausalLM GPT2LMHeadModel MistralForCausalLM Gemma2ForCausalLM Gemma3ForCausalLM".split()
BEAMS = {"num_beams": 3, "num_return_sequences": 2, "eos_token_id": EOS}


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 3}, BEAMS], ids=["greedy", "chunks", "beams"])
def test_decoders(name, options):
    assert_as_alone(model_of(name), prompts(), max_new_tokens=4, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lfm2ForCausalLM", BEAMS),
        ("Lfm2ForCausalLM", {"prefill_chunk_size": 4}),
        ("Mamba2ForCausalLM", {}),
        ("BloomForCausalLM", {}),
    ],
)
def test_recurrent_states_and_alibi(name, options):
    assert_as_alone(model_of(name), prompts([5, 1, 9, 5]), max_new_tokens=3, **options)


@pytest.mark.parametrize("name", ["MistralForCausalLM", "LlamaForCausalLM", "GPT2LMHeadModel", "Gemma2ForCausalLM"])
@torch.no_grad()
def test_a_step_makes_no_call_for_each_length(monkeypatch, name):
    model = model_of(name)
    cache = model(prompts(), use_cache=True)[CACHE]
    for slow in "for_each_length", "beside_rows":
        monkeypatch.setattr(each_row, slow, None)
    monkeypatch.setattr(attention, "attend_unfused", None)
    for _ in range(2):
        model(torch.full((len(LENGTHS), 1), 5, device=DEVICE), **{CACHE: cache})


def test_chunks_keep_attention_fused(monkeypatch):
    monkeypatch.setattr(attention, "attend_unfused", None)
    model_of("MistralForCausalLM").generate(prompts(), max_new_tokens=1, prefill_chunk_size=3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM"])
def test_the_launches_of_a_step_do_not_grow_with_the_batch(name):
    def launches(ids, tokens):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            model_of(name).generate(ids, max_new_tokens=tokens)
        return len([event for event in profile.events() if event.device_type.name == "CUDA"])

    few, many = (launches(ids, 4) - launches(ids, 2) for ids in map(prompts, ([12, 2], [*range(1, 13)] * 2)))
    assert 0 < many < few + 2 * 22  # for two steps and 22 more rows. Products choose their kernels by size.


@pytest.mark.parametrize("options", [{}, BEAMS], ids=["greedy", "beams"])
def test_through_unpadded(options):
    assert_as_alone(jagged.huggingface.unpadded(model_of("MistralForCausalLM")), prompts(), max_new_tokens=3, **options)


@pytest.mark.parametrize("kind", ["Lora", "PromptTuning", "PrefixTuning"])
@pytest.mark.parametrize(
    "route", [lambda model: model, lambda model: jagged.huggingface.unpadded(model)], ids=["direct", "unpadded"]
)
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_peft(kind, route):
    peft = pytest.importorskip("peft")
    settings = {"init_lora_weights": False} if kind == "Lora" else {"num_virtual_tokens": 2}
    config = getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(tiny("LlamaForCausalLM", attn_implementation="sdpa"), config).eval()
    assert_as_alone(route(model), prompts(), max_new_tokens=3)


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "BartForConditionalGeneration"])
@pytest.mark.parametrize(
    "options",
    [{"encoder_repetition_penalty": 1.5, "encoder_no_repeat_ngram_size": 2, "eos_token_id": EOS}, BEAMS],
    ids=["greedy", "beams"],
)
def test_encoder_decoders(name, options):
    ids = prompts()
    output = assert_as_alone(model_of(name), ids, max_new_tokens=4, **options)
    with_mask = model_of(name).generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, **options)
    assert with_mask.equal(output.sequences)


OPTIONS = {
    "eos": {"eos_token_id": EOS, "max_new_tokens": 6},
    "max_length": {"max_length": 11},
    "max_length with beams": {"max_length": 11, "num_beams": 2, "length_penalty": 2.0, "early_stopping": "never"},
    "min_length": {"min_length": 5, "eos_token_id": EOS},
    "min_new_tokens": {"min_new_tokens": 2, "eos_token_id": EOS},
    "forced tokens": {
        "max_length": 10,
        "forced_eos_token_id": 3,
        "forced_bos_token_id": 4,
        "begin_suppress_tokens": [5],
    },
    "decay": {"exponential_decay_length_penalty": (1, 2.0), "eos_token_id": EOS},
    "repetition": {"repetition_penalty": 2.0, "encoder_repetition_penalty": 1.5},
    "ngrams": {"no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 2},
    "long ngrams": {"no_repeat_ngram_size": 3, "num_beams": 2},
    "runs": {"bad_words_ids": [[2, 2, 3], [4, 4, 4, 5]], "renormalize_logits": True},
    "allowed tokens": {"prefix_allowed_tokens_fn": lambda _, row: [len(row) + 2, int(row[0])]},
    "no cache": {"use_cache": False},
    "chunks of one": {"prefill_chunk_size": 1},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(options):
    limit = {} if "max_length" in options else {"max_new_tokens": 4}
    assert_as_alone(model_of(), prompts(high=6), **limit | options)


def test_the_default_limit_stops_each_row_at_the_last_position():
    with pytest.warns(UserWarning, match="max_length"):
        output = assert_as_alone(model_of("GPT2LMHeadModel"), prompts([14, 9]))
    assert output.sequences.lengths().tolist() == [16, 16]


@pytest.mark.parametrize(
    "options", [{"max_length": 11, "repetition_penalty": 2.0}, {"max_new_tokens": 3, "num_beams": 2}]
)
@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
def test_embeddings_as_prompts(options):
    model = model_of()
    assert_as_alone(model, model.get_input_embeddings()(prompts()).detach(), "inputs_embeds", **options)


def test_the_continuations_follow_the_prompts():
    model, rows = model_of(), prompts().tolist()
    samples = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]
    batch = {name: x.to(DEVICE) for name, x in jagged.collate(samples, ragged=True).items()}
    out = model.generate(**batch, max_new_tokens=6, eos_token_id=EOS)
    new = out[:, batch["input_ids"].shape[1] :].tolist()
    assert [row + own for row, own in zip(rows, new, strict=True)] == out.tolist()
    assert len({*map(len, new)}) > 1


@pytest.mark.parametrize("beams", [1, 2])
def test_sampling_draws_what_left_padding_draws(beams):
    model, ids = model_of(), prompts()
    options = {"do_sample": True, "top_k": 9, "top_p": 0.9, "temperature": 1.5, "max_new_tokens": 4}
    options |= {"num_return_sequences": 2, "num_beams": beams}
    padded, mask = (x.to_dense(0, max(LENGTHS), padding_side="left") for x in (ids, torch.ones_like(ids)))
    torch.manual_seed(2)
    expected = model.generate(padded, attention_mask=mask, **options)[:, max(LENGTHS) :]
    torch.manual_seed(2)
    assert model.generate(ids, **options)[:, ids.repeat_interleave(2, 0).shape[1] :].tolist() == expected.tolist()


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_transition_scores(options):
    model, ids = model_of(), prompts()

    def scores_of(ids):
        out = model.generate(ids, max_new_tokens=6, eos_token_id=EOS, **SCORES, **options)
        return model.compute_transition_scores(
            out.sequences, out.scores, out.get("beam_indices"), normalize_logits=True
        )

    for own, row in zip(scores_of(ids).unbind(), ids.unbind(), strict=True):
        torch.testing.assert_close(own, scores_of(row[None])[0], **TOLERANCE)
    with pytest.raises(ValueError, match="as generate returned it"):
        model.compute_transition_scores(ids, (torch.zeros(len(ids), VOCABULARY),))


class ByLength(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores + torch.nn.functional.one_hot(input_ids.sum(1) % VOCABULARY, VOCABULARY) * 9 / input_ids.shape[1]


class Branching(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores if input_ids.shape[1] < 4 else -scores


def test_a_users_processors_get_the_rows():
    model, ids = model_of(), prompts()
    processors = [ByLength(), transformers.MinLengthLogitsProcessor(4, EOS, DEVICE)]
    assert_as_alone(model, ids, max_new_tokens=3, logits_processor=processors)
    late = transformers.MinNewTokensLengthLogitsProcessor(ids.shape[1], 2, EOS, DEVICE)
    out = model.generate(ids, max_new_tokens=4, eos_token_id=EOS, logits_processor=[late])
    assert out.tolist() == model.generate(ids, max_new_tokens=4, eos_token_id=EOS, min_new_tokens=2).tolist()


def test_a_branch_on_the_length_is_exact_or_raises():
    assert_as_alone(model_of(), prompts([4, 6]), max_new_tokens=2, logits_processor=[Branching()])
    with pytest.raises(ValueError, match=r"Branching compares the length.*lengths\(\)"):
        model_of().generate(prompts(), max_new_tokens=2, logits_processor=[Branching()])


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM"])
@pytest.mark.parametrize("stops", [{}, {"eos_token_id": EOS}], ids=["together", "apart"])
def test_a_second_turn_after_the_cache(name, stops):
    model = model_of(name, max_position_embeddings=32)
    first = model.generate(prompts(), max_new_tokens=6, return_dict_in_generate=True, **stops)
    ids = torch.cat([first.sequences, prompts([1, 4, 2, 3])], 1)
    again = functools.partial(model.generate, ids, max_new_tokens=2, **SCORES)
    if name == "MistralForCausalLM" and stops:
        with pytest.raises(ValueError, match="without a cache"):
            again(**{CACHE: first[CACHE]})
    else:
        torch.testing.assert_close(again(**{CACHE: first[CACHE]}).scores, again().scores, **TOLERANCE)


def test_a_cache_of_a_shared_prefix():
    model, prefix = model_of(), prompts([3]).values().expand(len(LENGTHS), -1)
    ids, options = torch.cat([prefix, prompts()], 1), {"max_new_tokens": 2, **SCORES}
    with torch.no_grad():
        cached = model.generate(ids, **{CACHE: model(prefix)[CACHE]}, **options)
    torch.testing.assert_close(cached.scores, model.generate(ids, **options).scores, **TOLERANCE)


@pytest.mark.parametrize("name", ["MistralForCausalLM", "Gemma2ForCausalLM", "GPT2LMHeadModel"])
@torch.no_grad()
def test_a_loop_of_ones_own(name):
    model, ids, more = model_of(name), prompts(), prompts([3] * len(LENGTHS)).to_dense(length=3)
    cache = model(ids, use_cache=True)[CACHE]
    logits = torch.cat([model(part, **{CACHE: cache}).logits for part in more.split(2, 1)], 1)
    for own, row, new in zip(logits, ids.unbind(), more, strict=True):
        torch.testing.assert_close(own, model(torch.cat([row, new])[None]).logits[0, -3:], **TOLERANCE)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["MistralForCausalLM", "GPT2LMHeadModel"])
@torch.no_grad()
def test_a_loop_that_grows_the_mask_and_makes_its_own_tokens(name, attention):
    model, ids = model_of(name), prompts()
    model.set_attn_implementation(attention)
    more, mask = torch.randint(2, 30, (len(LENGTHS), 3), device=DEVICE), torch.ones_like(ids)
    mask[mask.positions() == 1] = 0
    cache = model(ids, attention_mask=mask, use_cache=True)[CACHE]
    mask = torch.cat([mask, torch.ones_like(more)], 1)
    logits = model(more, attention_mask=mask, **{CACHE: cache}).logits
    for own, row, seen in zip(logits, torch.cat([ids, more], 1).unbind(), mask.unbind(), strict=True):
        torch.testing.assert_close(own, model(row[None], attention_mask=seen[None]).logits[0, -3:], **TOLERANCE)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["MistralForCausalLM", "GPT2LMHeadModel"])
@torch.no_grad()
def test_the_mask_of_a_padded_loop_raises(name, attention):
    model, ids, step = model_of(name), prompts(), torch.ones(len(LENGTHS), 1, dtype=torch.int64, device=DEVICE)
    model.set_attn_implementation(attention)
    output = model(ids, attention_mask=ids.mask().flip(1), use_cache=True)
    torch.testing.assert_close(output.logits.values(), model(ids).logits.values(), **TOLERANCE)
    with pytest.raises(ValueError, match="leave the mask out"):
        model(step, attention_mask=torch.cat([ids.mask(), step], 1), **{CACHE: output[CACHE]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_implementation": "static"}, "Pass 'dynamic'"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"token_healing": True}, "token_healing"),
        ({"streamer": object()}, "streamer"),
        ({"max_length": 9}, "max_length"),
        ({"attention_mask": torch.arange(12, device=DEVICE)[None] > 0}, "keep_where"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        model_of().generate(prompts(), **options)


def test_more_refusals():
    model, ids = model_of(), prompts()
    with pytest.raises(NotImplementedError, match="DynamicCache"):
        model.generate(ids, **{CACHE: transformers.StaticCache(model.config, 16)})
    with pytest.raises(NotImplementedError, match="one form"):
        model.generate(ids.to_dense(), attention_mask=torch.ones_like(ids))
    with pytest.raises(ValueError, match="BOS"):
        model.generate(prompts([2, 0]))
    with pytest.raises(NotImplementedError, match="decoder_input_ids"):
        model_of("T5ForConditionalGeneration").generate(ids, decoder_input_ids=ids)
    assert_as_alone(model, ids, max_new_tokens=1, cache_implementation="dynamic")


def test_rope_that_goes_by_the_longest_row_is_served_until_it_does():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = tiny("LlamaForCausalLM", max_position_embeddings=11, rope_parameters=rope)
    assert_as_alone(model, prompts(), max_new_tokens=3)
    with pytest.raises(NotImplementedError, match="past 11 tokens"):
        model.generate(prompts(), max_new_tokens=4)


def test_a_pretrained_model():
    require_model(name := "distilbert/distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(DEVICE)
    texts = ["Hello", "One, two, three, four", "The capital of France is Paris, and the capital of Italy is"]
    options = {
        "max_new_tokens": 5,
        "no_repeat_ngram_size": 2,
        "stop_strings": [", six", "Hello."],
        "tokenizer": tokenizer,
    }
    ids = jagged.from_rows(tokenizer(texts).input_ids).to(DEVICE)
    out = model.generate(ids, **options)
    alone = [tokenizer.decode(model.generate(row[None], **options)[0]) for row in ids.unbind()]
    assert tokenizer.batch_decode(out) == alone
    new = tokenizer.batch_decode(out[:, ids.shape[1] :])
    assert [text + own for text, own in zip(texts, new, strict=True)] == alone
    assert len({*(out.lengths() - ids.lengths()).tolist()}) > 1


def test_transformers_is_patched_as_it_loads_and_not_loaded_for_that():
    program = """if True:
        import sys, jagged
        assert "transformers" not in sys.modules
        from transformers.generation import utils
        assert utils.GenerationMixin.generate.__code__.co_filename == jagged._transformers.patches.__file__
        assert type(utils.__loader__).__name__ == "SourceFileLoader"
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_function_is_patched_in_a_model_that_was_imported_first(monkeypatch):
    name, names = "create_recurrent_attention_mask", ["transformers.masking_utils", "transformers.models.early"]
    modules = [types.ModuleType(path) for path in names]
    for module in modules:
        setattr(module, name, print)
        monkeypatch.setitem(sys.modules, module.__name__, module)
    patches._patch(modules[0])
    assert all(getattr(module, name).__wrapped__ is print for module in modules)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM"])
def test_all_layers_share_their_offsets(name):
    """Or each would build its own indices at every step."""
    output = model_of(name).generate(prompts(), max_new_tokens=3, num_beams=2, return_dict_in_generate=True)
    assert len({id(x._offsets) for layer in output[CACHE].layers for x in (layer.keys, layer.values)}) == 1


@torch.no_grad()
def test_rows_of_a_sliding_cache_keep_their_counts():
    model, ids, picks = model_of("MistralForCausalLM"), prompts(), torch.tensor([2, 1, 0, 3], device=DEVICE)
    cache, new = model(ids, use_cache=True)[CACHE], torch.full((4, 1), 5, device=DEVICE)
    cache.reorder_cache(picks)  # the rows that swap have the same number of keys
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.arange(0, 8, 2, device=DEVICE))
    expected = model(torch.cat([ids[picks], new], 1)).logits[:, -1]
    torch.testing.assert_close(model(new, **{CACHE: cache}).logits[:, 0], expected, **TOLERANCE)


def test_dense_calls_still_compile_to_one_graph():
    model, ids = model_of("MistralForCausalLM"), prompts([6, 6]).to_dense(length=6)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(ids, use_cache=True).logits, model(ids).logits)


def test_a_state_outside_the_cache_is_refused():
    model = model_of("RecurrentGemmaForCausalLM", block_types=("recurrent", "attention"), lru_width=32)
    with pytest.raises((NotImplementedError, IndexError), match=r"state in its modules|map_rows"):
        model.generate(prompts(), max_new_tokens=2)
