"""The samplers and their filters, in float32, on logits of `3 * randn`."""

import dataclasses
import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import jagged
from benchmarks.case import Peer
from benchmarks.contest import Contest
from benchmarks.table import RIVAL, ratio, rivals
from jagged import serving

_VOCABULARY, _BATCHES = 128_256, (1, 64, 512)
_K, _P, _MIN_P, _TEMPERATURE = 50, 0.9, 0.05, 0.8
_ROUNDS, _CHAIN = 32, 4
_WORST_BAR = 1.5
_SETS = 32  # of random numbers, used in turn: they decide how many rounds a rejection sampler takes
_SLACK = 1e-4  # how far rounding may move a sum of probabilities


@dataclasses.dataclass(frozen=True)
class _Filter:
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    top_k_first: bool = False

    def __call__(self, probs: torch.Tensor, slack: float = 0) -> torch.Tensor:
        """The probabilities of the tokens that are allowed, and 0 for the others."""
        if self.top_k or self.top_p:
            ranked = probs.topk(self.top_k).values if self.top_k else probs.sort(descending=True).values
            if self.top_p:
                sums = ranked.cumsum(1)
                goal = (self.top_p + slack) * (sums[:, -1:] if self.top_k_first else 1)
                ranked = ranked.gather(1, (sums[:, :-1] < goal).sum(1, keepdim=True))
            return probs * (probs >= ranked[:, -1:])
        return probs * (probs >= self.min_p * (1 - slack) * probs.amax(1, keepdim=True)) if self.min_p else probs


# The function, its settings, and what they mean.
_SAMPLERS: dict[str, tuple[str, dict[str, Any], _Filter]] = {
    "plain": ("sampling_from_probs", {}, _Filter()),
    "top-p": ("top_p_sampling_from_probs", {"top_p": _P}, _Filter(top_p=_P)),
    "top-k": ("top_k_sampling_from_probs", {"top_k": _K}, _Filter(_K)),
    "min-p": ("min_p_sampling_from_probs", {"min_p": _MIN_P}, _Filter(min_p=_MIN_P)),
    **{
        order: (
            "top_k_top_p_sampling_from_probs",
            {"top_k": _K, "top_p": _P, "filter_apply_order": order},
            _Filter(_K, _P, top_k_first=order == "top_k_first"),
        )
        for order in ("joint", "top_k_first")
    },
}


def _normalised(weights: torch.Tensor) -> torch.Tensor:
    return weights / weights.sum(-1, keepdim=True)


def _assert_likely(observed: torch.Tensor, outcomes: torch.Tensor, chances: torch.Tensor) -> None:
    """The sum of `observed [draws, B]` is near its mean, if row b gives `outcomes[b, i]` with `chances[b, i]`."""
    mean = (chances * outcomes).sum(1, keepdim=True)
    deviation = (observed.size(0) * (chances * (outcomes - mean) ** 2).sum()).sqrt()
    # The second term covers rare outcomes, whose sum is far from normal.
    assert (observed - mean.T).sum().abs() <= 5 * deviation + 2 * outcomes.max(), "the draws are improbable"


def _check_draws(tokens: torch.Tensor, expected: tuple[_Filter, torch.Tensor]) -> None:
    """FlashInfer takes no uniforms, so `tokens [draws, B]` are judged as a sample."""
    allow, probs = expected
    assert ((tokens >= 0) & (tokens < probs.size(1))).all(), "a draw failed"
    index, chances = tokens.T.long(), _normalised(allow(probs))
    assert allow(probs, _SLACK).gather(1, index).all(), "a token is not allowed"
    _assert_likely(chances.gather(1, index).T, chances, chances)


def _check_renormalised(found: torch.Tensor, expected: tuple[_Filter, torch.Tensor]) -> None:
    allow, probs = expected
    kept = found > 0
    assert (kept >= (allow(probs, -_SLACK) > 0)).all() and (kept <= (allow(probs, _SLACK) > 0)).all()
    assert torch.allclose(found.double(), _normalised(probs * kept), rtol=_SLACK, atol=0)


def _check_equal(found: torch.Tensor, expected: torch.Tensor) -> None:
    assert torch.equal(found, expected)


def _check_chains(tokens: torch.Tensor, expected: tuple[torch.Tensor, ...]) -> None:
    """`tokens [draws, B, n + 1]` are drafts, one token that the target prefers, and -1; and enough drafts pass."""
    draft, ids, target = expected
    accepted, place = (tokens >= 0).sum(2, keepdim=True) - 1, torch.arange(_CHAIN + 1, device=ids.device)
    assert (accepted >= 0).all() and (tokens < target.size(2)).all()
    last = tokens.gather(2, accepted)
    assert torch.equal(tokens, torch.where(place < accepted, F.pad(ids, (0, 1)), last.where(place == accepted, -1)))
    where = torch.arange(ids.size(0), device=ids.device)[:, None], accepted, last
    assert (target[where] > F.pad(draft, (0, 0, 0, 1))[where]).all()
    index = ids.long()[..., None]
    reaches = (target.gather(2, index) / draft.gather(2, index))[..., 0].clamp(max=1).cumprod(1)
    _assert_likely(accepted[..., 0], place, F.pad(reaches, (1, 0), value=1) - F.pad(reaches, (0, 1)))


def _drawing(draw: Callable[[Any], Any], sets: Sequence[Any], read: Callable[[Any], Any] = lambda x: x) -> Peer:
    """Each call takes the next set of random numbers, and the check sees a call with each."""
    turns = itertools.cycle(sets)
    return Peer(lambda: draw(next(turns)), lambda first: torch.stack([*map(read, [first, *map(draw, sets[1:])])]))


def _tokens(result: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return result[0].where(result[1], -1) if isinstance(result, tuple) else result


def _seeded(op: str, *operands: Any, read: Callable[[Any], Any] = lambda x: x, **settings: Any) -> dict[str, Any]:
    """FlashInfer's sampler in both its modes. Our uniforms are prebuilt, so it is spared asking torch for a seed."""

    def set_up(deterministic: bool, package: Any) -> Peer:
        function = functools.partial(getattr(package, op), *operands, **settings, deterministic=deterministic, offset=0)
        return _drawing(lambda seed: function(seed=seed), range(1, _SETS + 1), read)

    return {"deterministic": functools.partial(set_up, True), "unordered": functools.partial(set_up, False)}


def _multinomial(weights: Callable[[], torch.Tensor]) -> Peer:
    """Sorting is slow, so the check sees a single call."""
    return Peer(lambda: torch.multinomial(weights(), 1), lambda tokens: tokens.T)


class _Rows:
    """Makes the contests on one batch. Only the usual vocabulary has FlashInfer as a peer."""

    def __init__(self, device: str, shrink: int, batch: int, vocabulary: int, is_jagged: bool = False) -> None:
        self.device, self.has_peer = device, vocabulary == _VOCABULARY and not is_jagged
        batch, vocabulary = max(batch // shrink, min(batch, 4)), max(vocabulary // shrink, 4 * _K)
        self.size = f"{batch} x {'up to ' * is_jagged}{vocabulary:,}"
        generator = random.Random(0)
        lengths = [generator.randint(_K, vocabulary) if is_jagged else vocabulary for _ in range(batch)]
        real = torch.arange(vocabulary, device=device) < torch.tensor(lengths, device=device)[:, None]
        self.logits = (3 * torch.randn(batch, vocabulary, device=device)).where(real, -math.inf)
        self.probs, self.byte_count = self.logits.softmax(1), 4 * sum(lengths)
        self.uniforms = torch.rand(_SETS, _ROUNDS, batch, device=device).unbind()
        self.operand = lambda padded: jagged.from_lengths(padded[real], lengths) if is_jagged else padded

    def contest(
        self,
        name: str,
        contenders: dict[str, Callable[[], Peer]],
        ways: dict[str, Callable[[Any], Peer]],
        check: Callable[[Any, Any], None],
        expected: Any,
        in_table: bool = True,
    ) -> Contest:
        contenders = contenders | (rivals(self.device, **ways) if self.has_peer else {})
        bar = _WORST_BAR if in_table and self.has_peer else None
        return Contest(f"{name}, {self.size}", contenders, expected, RIVAL, bar, self.byte_count, check=check)

    def sampler(self, name: str) -> Contest:
        op, settings, allow = _SAMPLERS[name]
        probs, sets = self.operand(self.probs), self.uniforms if settings else [rounds[0] for rounds in self.uniforms]

        def ours() -> Peer:
            return _drawing(functools.partial(getattr(serving, op), probs, **settings), sets, _tokens)

        contenders = {"ours": ours, "torch": lambda: _multinomial(lambda: allow(self.probs))}
        ways = _seeded(op, probs, **settings)
        return self.contest(name, contenders, ways, _check_draws, (allow, self.probs.double()), name != "top_k_first")

    def renorm(self, kind: str, setting: Any) -> Contest:
        allow, op = _Filter(**{kind: setting}), f"{kind}_renorm_prob"

        def calling(function: Callable[..., torch.Tensor]) -> Peer:
            return Peer(lambda: function(self.probs, setting))

        return self.contest(
            f"{kind.replace('_', '-')} renorm",
            {
                "ours": lambda: calling(getattr(serving, op)),
                "torch": lambda: Peer(lambda: _normalised(allow(self.probs))),
            },
            {"default": lambda package: calling(getattr(package, f"{op}s"))},
            _check_renormalised,
            (allow, self.probs.double()),
        )

    def mask(self) -> Contest:
        def plain() -> torch.Tensor:
            return self.logits.where(self.logits >= self.logits.topk(_K).values[:, -1:], -math.inf)

        return self.contest(
            "top-k mask",
            {"ours": lambda: Peer(lambda: serving.top_k_mask_logits(self.logits, _K)), "torch": lambda: Peer(plain)},
            {"default": lambda package: Peer(lambda: package.top_k_mask_logits(self.logits, _K))},
            _check_equal,
            plain(),
        )

    def sample(self, filtered: bool) -> Contest:
        """Here both libraries make their own random numbers."""
        settings: dict[str, Any] = {"top_k": _K, "top_p": _P} if filtered else {}
        allow, logits = _Filter(**settings, top_k_first=True), self.operand(self.logits)
        op = "top_k_top_p_sampling_from" if filtered else "sampling_from"

        def repeating(draw: Callable[[], torch.Tensor]) -> Peer:
            return _drawing(lambda _: draw(), range(_SETS))

        def from_logits(package: Any) -> Peer:
            return repeating(lambda: getattr(package, f"{op}_logits")(logits / _TEMPERATURE, **settings))

        def from_probs(package: Any) -> Peer:
            return repeating(lambda: getattr(package, f"{op}_probs")(package.softmax(logits, _TEMPERATURE), **settings))

        return self.contest(
            "sample" + ", top-k and top-p" * filtered,
            {
                "ours": lambda: repeating(lambda: serving.sample(logits, temperature=_TEMPERATURE, **settings)),
                "torch": lambda: _multinomial(lambda: allow((self.logits / _TEMPERATURE).softmax(1))),
            },
            {"logits": from_logits, "softmax": from_probs},
            _check_draws,
            (allow, (self.logits.double() / _TEMPERATURE).softmax(1)),
            in_table=False,
        )

    def chain(self) -> Contest:
        batch, vocabulary = self.logits.shape
        logits = 3 * torch.randn(batch, _CHAIN + 1, vocabulary, device=self.device)
        # A draft near enough to the target that chains of every length occur.
        draft, target = (logits + 0.5 * torch.randn_like(logits))[:, :-1].softmax(2).contiguous(), logits.softmax(2)
        ids = torch.multinomial(draft.flatten(0, 1), 1).view(batch, _CHAIN).int()
        sets, counters = torch.rand(_SETS, batch, _CHAIN + 1, device=self.device).unbind(), ids.new_zeros(2, batch)
        contest = self.contest(
            f"speculative chain of {_CHAIN}",
            {"ours": lambda: _drawing(lambda u: serving.chain_speculative_sampling(draft, ids, u, target), sets)},
            _seeded("chain_speculative_sampling", draft, ids, target, *counters, read=lambda result: result[0]),
            _check_chains,
            (draft, ids, target),
        )
        return dataclasses.replace(contest, floor_bytes=2 * self.byte_count)  # a row of the draft and of the target


def contests(device: str, shrink: int) -> Iterator[Contest]:
    torch.manual_seed(0)
    for batch in _BATCHES:
        rows = _Rows(device, shrink, batch, _VOCABULARY)
        yield from map(rows.sampler, _SAMPLERS)
        yield from map(rows.renorm, ("top_p", "top_k"), (_P, _K))
        yield rows.mask()
        yield from map(rows.sample, (False, True))
        if batch == 64:
            yield rows.chain()
    for batch, vocabulary, is_jagged in ((64, 32_000, False), (8, 50_257, False), (64, _VOCABULARY, True)):
        rows = _Rows(device, shrink, batch, vocabulary, is_jagged)
        yield from map(rows.sampler, ("plain", "top-p", "top-k"))
        yield rows.sample(filtered=True)


def summary(records: Sequence[dict[str, Any]]) -> str:
    """The verdict on the rows that have a bar."""
    cells = [record for record in records if record["bar"]]
    ratios = [(found, record["contest"]) for record in cells if (found := ratio(record, RIVAL))]
    if not ratios:
        return "no ratios to the peer"
    mean, (worst, name) = statistics.geometric_mean(found for found, _ in ratios), max(ratios)
    return (
        f"geometric mean of {len(ratios)} of the {len(cells)} cells with a bar: {mean:.2f} of the peer, bar 1"
        f"{', over the bar' * (mean >= 1)}\n"
        f"worst: {name}: {worst:.2f}, bar {_WORST_BAR}{', over the bar' * (worst > _WORST_BAR)}"
    )
