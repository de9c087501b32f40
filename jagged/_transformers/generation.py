"""`generate` from ragged prompts.

Its Python has one length for the whole batch, in the limits, the beams and the chunks of a prefill. So it keeps its
books on ids that are padded on the left, and a few of its steps are replaced: the model gets only real tokens, and
whatever goes by a length gets each row's own.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._api.constructors import from_dense
from jagged._base import torch_private
from jagged._structure import offsets_cache
from jagged._tensor.tensor import JaggedTensor
from jagged._transformers import caches, processors, recurrent, rope
from jagged._transformers.prompts import ROW_BY_ROW, Prompts, repeated

_SEARCHES = ("greedy_search", "sample", "beam_search", "beam_sample")
_NEW_TOKENS = "_jagged_new_tokens"  # an attribute of the sequences


def generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values(), getattr(kwargs.get("encoder_outputs"), "last_hidden_state", None)]
    if not any(isinstance(x, JaggedTensor) for x in given):
        return original(model, *args, **kwargs)
    arguments = inspect.signature(original).bind(model, *args, **kwargs).arguments
    arguments = {**arguments.pop("kwargs", {}), **dict([*arguments.items()][1:])}
    if arguments.get("inputs") is not None and arguments.get(model.main_input_name) is None:
        arguments[model.main_input_name] = arguments.pop("inputs")
    _require_served(model, arguments)
    is_ragged = any(isinstance(arguments.get(name), JaggedTensor) for name in ("input_ids", "inputs_embeds"))
    if model.config.is_encoder_decoder or not is_ragged:  # the decoder's rows have one length
        return original(model, *args, **kwargs)
    prompts = Prompts(arguments)
    call = _Call(model, prompts)
    return call.finished(original(call.stand_in(), **arguments | prompts.padded(arguments)))


def _require_served(model: Any, arguments: dict[str, Any]) -> None:
    if not hasattr(model, "_prefill"):
        raise NotImplementedError(f"generate: jagged input needs transformers 5.17 or later. Upgrade it. {ROW_BY_ROW}")
    options = {name: x for name, x in arguments.items() if name != "generation_config"}
    config = model._prepare_generation_config(arguments.get("generation_config"), **options)[0]
    search = config.get_generation_mode(arguments.get("assistant_model")).value
    rows = max((len(x) for x in arguments.values() if isinstance(x, JaggedTensor)), default=0)
    refusals = {
        f"{search.replace('_', ' ')}. Use greedy search, sampling or beams": search not in _SEARCHES,
        f"cache_implementation={config.cache_implementation!r}, which has no length for each row. Pass 'dynamic'": (
            config.cache_implementation not in (None, "dynamic")
        ),
        "a static, quantized or offloaded cache. Pass a DynamicCache": any(
            caches.has_fixed_form(arguments.get(name)) for name in caches.NAMES
        ),
        f"{model.config._attn_implementation!r} attention. Call model.set_attn_implementation('sdpa')": any(
            kind in (model.config._attn_implementation or "") for kind in ("flash", "flex", "paged")
        ),
        "custom_generate. Pad the prompts": arguments.get("custom_generate") is not None,
        "dense prompts beside a jagged attention_mask. Pass both in one form": any(
            type(arguments.get(name)) is torch.Tensor for name in ("input_ids", "inputs_embeds")
        )
        and isinstance(arguments.get("attention_mask"), JaggedTensor),
        "token_healing. Heal the prompts first": config.token_healing,
        "a streamer for several rows. Leave it out": arguments.get("streamer") is not None and rows > 1,
        **{
            f"jagged {name}. Give all rows of it one length": isinstance(arguments.get(name), JaggedTensor)
            for name in ("decoder_input_ids", "decoder_inputs_embeds", "negative_prompt_ids")
        },
    }
    if cause := next((cause for cause, applies in refusals.items() if applies), None):
        raise NotImplementedError(f"generate cannot serve jagged input with {cause}. {ROW_BY_ROW}")


class _Call:
    """One call of `generate` on a decoder. The methods that have the names of transformers' replace those."""

    def __init__(self, model: Any, prompts: Prompts) -> None:
        self.model, self.prompts, self.rope_limits = model, prompts, rope.limits(model.config.get_text_config())
        self.last_positions: torch.Tensor | None = None

    def stand_in(self) -> Any:
        """The model is never edited, so other threads may use it."""
        stand_in = object.__new__(type(self.model))
        vars(stand_in).update(vars(self.model), __call__=self.model.__call__)
        for name in "_prepare_generated_length", "_get_logits_processor", "_get_stopping_criteria", "_prefill":
            vars(stand_in)[name] = getattr(self, name)
        # transformers reads this signature to see which arguments the model takes.
        vars(stand_in)["prepare_inputs_for_generation"] = _with_signature(
            self.prepare_inputs_for_generation, self.model.prepare_inputs_for_generation
        )
        return stand_in

    def _prepare_generated_length(self, generation_config: Any, **options: Any) -> Any:
        """Ask transformers for the limits of a prompt of each length."""
        config, prompts = generation_config, self.prompts
        found: dict[int, tuple[int, int, int]] = {}
        for length in prompts.lengths.unique().tolist():
            own = options | {"inputs_tensor": options["inputs_tensor"][:, :length]}
            own["input_ids_length"] = min(length, prompts.ids_width)
            if found:  # one warning about limits that are given twice is enough
                own["has_default_max_length"] |= config.max_new_tokens is not None
                own["has_default_min_length"] = True
            alone = self.model._prepare_generated_length(copy.copy(config), **own)
            if length == prompts.width:
                self.model._validate_generated_length(alone, own["input_ids_length"], has_default_max_length=False)
            # The last is where `generate` has `begin_suppress_tokens` act.
            is_forced = own["input_ids_length"] <= 1 and config.forced_bos_token_id is not None
            found[length] = alone.max_length, alone.min_length or 0, own["input_ids_length"] + is_forced
        columns = torch.tensor([found[length] for length in prompts.lengths.tolist()], device="cpu").unbind(1)
        self.limits = dict(zip(("max_length", "min_length", "begin_index"), columns, strict=True))
        self.most_new = self.limits["max_length"] + prompts.pads - prompts.ids_width
        config.max_length = prompts.ids_width + int(self.most_new.max())
        config.min_length = int(self.limits["min_length"].max())
        self.config, self.returns_dict = config, config.return_dict_in_generate
        config.return_dict_in_generate |= config.num_beams > 1  # only `beam_indices` says where a beam ends
        return config

    def _get_logits_processor(self, **options: Any) -> Any:
        options["model_kwargs"] = {**options["model_kwargs"], "attention_mask": None}  # no processor is to skip padding
        if options["encoder_input_ids"].dim() == 2:
            options["encoder_input_ids"] = self.prompts.ids
        found = self.model._get_logits_processor(**options)
        return processors.for_rows(found, options["logits_processor"], self.prompts, self.limits)

    def _get_stopping_criteria(self, **options: Any) -> Any:
        found = self.model._get_stopping_criteria(**options)
        adapted = processors.for_rows(found, options["stopping_criteria"], self.prompts, self.limits)
        self.stopping = processors.Counting(adapted, found)
        return type(found)([self.stopping])

    def _prefill(self, input_ids: torch.Tensor, config: Any, model_kwargs: dict[str, Any], **options: Any) -> Any:
        """The chunks end where all rows do, so the last one gives each row's logits."""
        self.cache = _cache_in(model_kwargs)
        cached = caches.cached_lengths(self.cache, len(input_ids))
        if (cached >= repeated(self.prompts.lengths, len(input_ids))).any():
            raise ValueError("generate: beside a cache, each prompt must hold the cached tokens and at least one more")
        inputs, is_real = self._inputs(input_ids, {**model_kwargs, **options}, cached)
        if (positions := inputs.get("position_ids")) is not None and self.most_new.min() < self.most_new.max():
            most_new = offsets_cache.upload(repeated(self.most_new, len(input_ids)), positions.device)
            self.last_positions = positions[..., -1:] + most_new[:, None] - 1
        first, size = int(is_real.any(0).nonzero()[0]), config.prefill_chunk_size or is_real.size(1)
        if config.prefill_chunk_size and _cache_in(inputs) is None:
            raise ValueError("generate: prefill_chunk_size needs a cache; leave out use_cache=False")
        if caches.has_layer(_cache_in(inputs), "LinearAttention"):
            return self._prefill_by_length(inputs, is_real, size, cached)
        for start in range(first, is_real.size(1), size):
            outputs = self.model(**self.prompts.unpadded(inputs, is_real, slice(start, start + size)), return_dict=True)
        return outputs

    def _prefill_by_length(self, inputs: dict[str, Any], is_real: torch.Tensor, size: int, cached: torch.Tensor) -> Any:
        cache, others = _cache_in(inputs), [x for name, x in inputs.items() if name not in self.prompts.names]
        wants_more = self.config.output_hidden_states or self.config.output_attentions
        if cached.any() or wants_more or any(map(torch.is_tensor, torch_private.tree_leaves(others))):
            raise NotImplementedError(
                "generate: a model with a recurrent state takes ragged prompts only with an empty cache, no other "
                f"tensors, and no hidden states or attentions to return. Pad the prompts on the left. {ROW_BY_ROW}"
            )

        def run(rows: torch.Tensor, own: Any) -> Any:
            given = {name: own if x is cache else x for name, x in inputs.items()}
            for columns in is_real[rows[0]].nonzero()[:, 0].split(size):
                chunk = self.prompts.for_each_token(given, lambda x: x[rows[:, None], columns])  # noqa: B023
                outputs = self.model(**chunk, return_dict=True)
            return outputs

        return recurrent.prefill(self.model, run, is_real.sum(1), cache)

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:
        """After the prefill. With a cache each row has one new token, and that is a dense batch."""
        inputs, is_real = self._inputs(input_ids, kwargs, 0)
        if self.last_positions is not None:  # a row that has stopped must not run past the model's last position
            inputs["position_ids"] = inputs["position_ids"].minimum(self.last_positions)
        return inputs if is_real is None else self.prompts.unpadded(inputs, is_real)

    def _inputs(self, ids: torch.Tensor, kwargs: dict[str, Any], cached: Any) -> tuple[dict[str, Any], Any]:
        """What the model prepares from padded ids, and which of those tokens it is to get; None for one in each row."""
        new = ids.size(1) - self.prompts.ids_width
        self._require_same_rope(new)
        inputs = self.model.prepare_inputs_for_generation(ids, **kwargs)
        mask, width = inputs.pop("attention_mask", None), self.prompts.width + new
        count = next(x for name in ("inputs_embeds", "input_ids") if (x := inputs.get(name)) is not None).size(1)
        if new and count == 1:
            return inputs, None
        skipped = self.prompts.width - repeated(self.prompts.lengths, len(ids)) + cached
        is_real = torch.arange(width, device="cpu") >= skipped[:, None]
        if count == width:
            return inputs, is_real
        if count > width and is_real.all():
            return inputs, is_real.new_ones(len(ids), count)
        if torch.is_tensor(mask) and mask.shape == (len(ids), count) and not torch.as_tensor(cached).any():
            return inputs, mask.cpu().bool()  # with the virtual tokens of prompt tuning
        raise NotImplementedError(
            f"generate: {type(self.model).__name__} made {count} tokens of {width}, with no mask that says which are "
            f"padding. Pad the prompts on the left. {ROW_BY_ROW}"
        )

    def _require_same_rope(self, new: int) -> None:
        for kind, limit in self.rope_limits:
            shortest, longest = int(self.prompts.lengths.min()) + new, self.prompts.width + new
            all_switch = kind == "longrope" and shortest - new > limit and not self.config.prefill_chunk_size
            if shortest < longest and longest > limit and not all_switch:
                raise NotImplementedError(
                    f"generate: past {limit} tokens, {kind!r} RoPE sets the frequencies of all rows by the longest. "
                    f"Lower max_new_tokens. {ROW_BY_ROW}"
                )

    def finished(self, output: Any) -> Any:
        """Each sequence without the padding before it, and up to the token at which it stopped."""
        padded, prompts = output if torch.is_tensor(output) else output.sequences, self.prompts
        if self.config.num_beams > 1:
            counts = (output.beam_indices >= 0).sum(1).cpu().minimum(repeated(self.most_new, len(padded)))
        else:
            counts = self.stopping.counts()
            if self.returns_dict or getattr(self.cache, "_is_user_defined", False):
                caches.forget_last(_cache_in(output) if self.returns_dict else self.cache, counts.max() - counts)
        columns = torch.arange(padded.size(1), device="cpu")
        is_real = (columns >= repeated(prompts.pads, len(padded))[:, None]) & (
            columns < prompts.ids_width + counts[:, None]
        )
        sequences = prompts.unpadded({"input_ids": padded}, is_real)["input_ids"]
        if not self.returns_dict:
            return sequences
        vars(sequences)[_NEW_TOKENS], output["sequences"] = counts, sequences
        return output


def _with_signature(function: Callable[..., Any], like: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    method.__signature__ = inspect.signature(like)  # type: ignore[attr-defined]
    return method


def _cache_in(items: Any) -> Any:
    return next((items[name] for name in caches.NAMES if name in items and items[name] is not None), None)


def transition_scores(
    original: Callable[..., Any], model: Any, sequences: Any, scores: Sequence[torch.Tensor], *args: Any, **kwargs: Any
) -> Any:
    """transformers takes the last `len(scores)` tokens of every row for the generated ones."""
    if not isinstance(sequences, JaggedTensor):
        return original(model, sequences, scores, *args, **kwargs)
    if (counts := vars(sequences).get(_NEW_TOKENS)) is None:
        raise ValueError(
            "compute_transition_scores cannot tell where the prompts end in these jagged sequences; "
            "pass output.sequences itself, as generate returned it"
        )
    last = from_dense(sequences.to_dense(0, int(counts.max()), padding_side="left"), counts, padding_side="left")
    return from_dense(original(model, last.to_dense(0, int(counts.max())), scores, *args, **kwargs), counts)
