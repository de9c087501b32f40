"""Give each logits processor and stopping criterion the ids in a form that it reads as each row alone."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._structure import offsets_cache
from jagged._structure.ambiguity import mark_batch
from jagged._tensor import watch
from jagged._tensor.comparisons import rows_must_agree
from jagged._tensor.sizes import RaggedSize
from jagged._transformers.prompts import ROW_BY_ROW, Prompts, repeated

# These act on the rows whose length compares so with one of their attributes, and read nothing else of the ids.
_BY_LENGTH: dict[str, tuple[str | None, Callable[[Any, Any], Any]]] = {
    "MaxLengthCriteria": ("max_length", operator.ge),
    "MinLengthLogitsProcessor": ("min_length", operator.lt),
    "ForcedBOSTokenLogitsProcessor": (None, lambda length, _: length == 1),
    "ForcedEOSTokenLogitsProcessor": ("max_length", lambda length, limit: length == limit - 1),
    "SuppressTokensAtBeginLogitsProcessor": ("begin_index", operator.eq),
}
# These look for runs of tokens, and none matches padding that lies outside the vocabulary.
_MATCHING = frozenset(
    """NoRepeatNGramLogitsProcessor EncoderNoRepeatNGramLogitsProcessor SequenceBiasLogitsProcessor
    NoBadWordsLogitsProcessor StopStringCriteria""".split()
)
# As `generate` sets them up, these count from the end of the padded prompts, or read at most a row's set of tokens.
_ON_PADDED = frozenset(
    """MinNewTokensLengthLogitsProcessor ExponentialDecayLengthPenalty RepetitionPenaltyLogitsProcessor
    EosTokenCriteria MaxTimeCriteria SuppressTokensLogitsProcessor LogitNormalization
    InfNanRemoveLogitsProcessor""".split()
)
_NO_TOKEN = 2**31 - 1


def for_rows(steps: Any, users: Sequence[Any] | None, prompts: Prompts, limits: dict[str, torch.Tensor]) -> Any:
    """A list of processors or criteria, for padded ids. `limits` replace attributes of those that `generate` made."""

    def adapted(step: Any) -> Any:
        name = type(step).__name__ if type(step).__module__.startswith("transformers.generation.") else ""
        is_users = any(step is own for own in users or ())
        if name in _BY_LENGTH:
            return _by_length(step, prompts, {} if is_users else limits)
        if name in _MATCHING:
            return _matching(step, prompts)
        if name.endswith("LogitsWarper") or (name in _ON_PADDED and not is_users):
            return step
        return _on_rows(step, prompts)

    return type(steps)(map(adapted, steps))


def _by_length(step: Any, prompts: Prompts, limits: dict[str, torch.Tensor]) -> Callable[..., Any]:
    attribute, acts_on = _BY_LENGTH[type(step).__name__]
    limit = limits.get(attribute, getattr(step, attribute)) if attribute else 0
    limit = limit.formula.on_host() if type(limit) is RaggedSize else torch.as_tensor(limit, device="cpu")
    is_criterion, step = type(step).__name__.endswith("Criteria"), copy.copy(step)

    def run(ids: torch.Tensor, scores: Any) -> Any:
        lengths, own = prompts.lengths_in(ids), repeated(limit.view(-1), len(ids))
        acts = acts_on(lengths, own)
        if is_criterion:
            return bool(acts.any()) and offsets_cache.upload(acts, ids.device)
        if not acts.any():
            return scores
        row = int(acts.nonzero()[0])
        if attribute:
            setattr(step, attribute, int(own[row]))
        changed = step(ids[:, ids.size(1) - int(lengths[row]) :], scores)
        return changed if acts.all() else changed.where(offsets_cache.upload(acts, scores.device)[:, None], scores)

    return run


def _matching(step: Any, prompts: Prompts) -> Callable[..., Any]:
    def run(ids: torch.Tensor, scores: Any) -> Any:
        pads = offsets_cache.upload(repeated(prompts.pads, len(ids)), ids.device)
        is_padding = torch.arange(ids.size(1), device=ids.device) < pads[:, None]
        return step(ids.masked_fill(is_padding, scores.size(-1) if torch.is_tensor(scores) else _NO_TOKEN), scores)

    return run


def _on_rows(step: Any, prompts: Prompts) -> Callable[..., Any]:
    refusal = (
        f"generate: {type(step).__name__} compares the length of input_ids in Python, and the rows give different "
        f"answers. Compare input_ids.lengths(), and choose with torch.where. {ROW_BY_ROW}"
    )

    def run(ids: torch.Tensor, scores: Any) -> Any:
        rows, _lease = prompts.rows_in(ids), watch.lease()  # so that the batch axis of the scores is followed
        with rows_must_agree(refusal):
            return step(rows, mark_batch(scores, len(ids)) if torch.is_tensor(scores) else scores)

    return run


class Counting:
    """All stopping criteria as one, which counts the tokens that each sequence gets before it stops."""

    def __init__(self, criteria: Any, originals: Sequence[Any]) -> None:
        self.criteria = criteria
        self.verdicts: list[torch.Tensor] = []
        for criterion in originals:
            if hasattr(criterion, "eos_token_id"):  # which makes `generate` feed padding to the rows that have stopped
                self.eos_token_id = criterion.eos_token_id

    def __call__(self, ids: torch.Tensor, scores: Any) -> torch.Tensor:
        self.verdicts.append(self.criteria(ids, scores))
        return self.verdicts[-1]

    def counts(self) -> torch.Tensor:
        """On the host."""
        return (torch.stack(self.verdicts).cpu()[:-1].cumsum(0) == 0).sum(0) + 1
