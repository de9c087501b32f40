"""Draw a token from each row: with the caller's uniforms from probabilities, or in one call from logits."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._ops.serving.sampling import SETTINGS, draw
from jagged.serving._distributions import Distributions, Setting, distributions
from jagged.serving._operands import entry
from jagged_kernels.common.operands import LONGEST_DISTRIBUTION

# A rejection leaves a uniform share of the mass, and the likeliest token is always allowed. So even for the longest
# and flattest row, the chance to use up this many rounds is below 1e-16.
_ROUNDS = 64
_NEUTRAL = float(LONGEST_DISTRIBUTION), 1.0, 0.0, 1.0  # the settings that change nothing


def _settings(op: str, rows: Distributions, given: dict[str, Any]) -> tuple[list[torch.Tensor | None], list[float]]:
    by_row: list[torch.Tensor | None] = [None] * len(SETTINGS)
    for_all = list(_NEUTRAL)
    for name, setting in given.items():
        place = SETTINGS.index(name)
        by_row[place], for_all[place] = rows.setting(setting, op, name)
    return by_row, for_all


def _reject(
    op: str,
    scores: torch.Tensor,
    uniform_samples: torch.Tensor,
    order: str = "joint",
    logits: bool = False,
    **settings: Setting,
) -> tuple[torch.Tensor, torch.Tensor]:
    rows = distributions(scores, op, "logits" if logits else "probs")
    uniforms = rows.uniforms(uniform_samples, op, "[R, B], with a round or more,", -1, rows.rows)
    samples, success = draw(*rows, uniforms, *_settings(op, rows, settings), logits, order)
    return samples, success


@entry()
def sample(
    logits: torch.Tensor,
    *,
    temperature: Setting = 1.0,
    top_k: Setting | None = None,
    top_p: Setting | None = None,
    min_p: Setting | None = None,
    generator: torch.Generator | Sequence[torch.Generator | None] | None = None,
) -> torch.Tensor:
    """Draw a token from each row of `logits`, dense `[B, V]` or jagged `[B, j]`. The result is int64 `[B]`.

    Each setting is a number or a tensor `[B]`. They apply in the order of the signature, each to what the one before
    left. A `temperature` of 0 is greedy. In a tensor, a `top_k` below 1 switches that filter off. NaN counts as -inf;
    a row with nothing above that gives token 0, and an empty jagged row -1.

    With a list of generators, one for each row, a request draws the same whatever shares its batch. A None in the list
    stands for the device's default generator.

    >>> logits = torch.tensor([[1.0, 3.0, 2.0], [5.0, 0.0, 4.0]])
    >>> sample(logits, temperature=torch.tensor([0.0, 0.8]), top_k=torch.tensor([0, 1])).tolist()
    [1, 0]
    """
    rows = distributions(logits, "sample", "logits")
    if rows.offsets is None and rows.rows and not rows.max_len:
        raise ValueError(f"sample: logits of shape {list(logits.shape)} have no token to draw")
    chosen = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    chosen = {name: given for name, given in chosen.items() if given is not None}
    settings = _settings("sample", rows, {"temperature": temperature, **chosen})
    options: dict[str, Any] = {"dtype": torch.float32, "device": rows.scores.device}
    if isinstance(generator, (list, tuple)):
        uniforms = _for_each_row(generator, rows)
    elif not isinstance(temperature, torch.Tensor) and temperature == 0:
        uniforms, settings = (
            torch.empty((1, rows.rows), **options),
            _settings("sample", rows, {"temperature": 0}),
        )  # unused
    else:
        if generator is not None:  # which torch does not take beside a symbolic size, even as None
            options["generator"] = generator
        uniforms = torch.rand((_ROUNDS if chosen else 1, rows.rows), **options)
    return draw(*rows, uniforms, *settings, True, "sample")[0]


def _for_each_row(generators: Sequence[torch.Generator | None], rows: Distributions) -> torch.Tensor:
    """Each generator gives all the rounds, even for a greedy row, so how far it moves never depends on the settings."""
    if len(generators) != rows.rows:
        raise ValueError(f"sample: there are {rows.rows} rows, but {len(generators)} generators; pass one for each row")
    uniforms = rows.scores.new_empty((rows.rows, _ROUNDS), dtype=torch.float32)
    for own, generator in zip(uniforms.unbind(), generators, strict=True):
        own.uniform_(generator=generator)
    return uniforms.T.contiguous()


@entry()
def sampling_from_probs(probs: torch.Tensor, uniform_samples: torch.Tensor, deterministic: bool = True) -> torch.Tensor:
    """For each row of `probs`, dense `[B, V]` or jagged `[B, j]`: where its running sum first exceeds its uniform.

    `uniform_samples [B]` lie in [0, 1), and the result is int32 `[B]`. Rows should sum to 1, which is not checked.
    Every sampler repeats bit for bit, whatever `deterministic` says.

    >>> probs = torch.tensor([[0.125, 0.5, 0.125, 0.25]] * 4)
    >>> sampling_from_probs(probs, torch.tensor([0, 0.125, 0.625, 0.75])).tolist()
    [0, 1, 2, 3]
    """
    op = "sampling_from_probs"
    rows = distributions(probs, op, "probs")
    uniforms = rows.uniforms(uniform_samples, op, "[B]", rows.rows)
    return draw(*rows, uniforms, *_settings(op, rows, {}), False, "plain")[0]


@entry()
def top_p_sampling_from_probs(
    probs: torch.Tensor, uniform_samples: torch.Tensor, top_p: Setting, deterministic: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw among the tokens above which lies less than `top_p` of the mass: int32 samples `[B]` and bool success.

    `probs` is dense `[B, V]` or jagged `[B, j]`, and `top_p` a number or `[B]`. A row gets an attempt for each round of
    `uniform_samples [R, B]`; 32 is customary. If all fail, its flag is false and its sample the last candidate.

    >>> probs, uniforms = torch.tensor([[0.125, 0.5, 0.125, 0.25]]), torch.tensor([[0.0625], [0.75], [0.5]])
    >>> top_p_sampling_from_probs(probs, uniforms, 0.75)
    (tensor([3], dtype=torch.int32), tensor([True]))
    """
    return _reject("top_p_sampling_from_probs", probs, uniform_samples, top_p=top_p)


@entry()
def top_k_sampling_from_probs(
    probs: torch.Tensor, uniform_samples: torch.Tensor, top_k: Setting, deterministic: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `top_p_sampling_from_probs`, among the `top_k` likeliest tokens and any ties with the last of them.

    >>> probs, uniforms = torch.tensor([[0.125, 0.5, 0.125, 0.25]]), torch.tensor([[0.0625], [0.75], [0.5]])
    >>> top_k_sampling_from_probs(probs, uniforms, 1)
    (tensor([1], dtype=torch.int32), tensor([True]))
    """
    return _reject("top_k_sampling_from_probs", probs, uniform_samples, top_k=top_k)


@entry()
def min_p_sampling_from_probs(
    probs: torch.Tensor, uniform_samples: torch.Tensor, min_p: Setting, deterministic: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `top_p_sampling_from_probs`, among the tokens that are at least `min_p` times as likely as the likeliest.

    >>> probs, uniforms = torch.tensor([[0.125, 0.5, 0.125, 0.25]]), torch.tensor([[0.0625], [0.75], [0.5]])
    >>> min_p_sampling_from_probs(probs, uniforms, 0.5)
    (tensor([3], dtype=torch.int32), tensor([True]))
    """
    return _reject("min_p_sampling_from_probs", probs, uniform_samples, min_p=min_p)


@entry()
def top_k_top_p_sampling_from_probs(
    probs: torch.Tensor,
    uniform_samples: torch.Tensor,
    top_k: Setting,
    top_p: Setting,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    **kwargs: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `top_p_sampling_from_probs`, under both filters.

    "top_k_first" measures `top_p` on the renormalised top k, and "joint" on the row as it is. The only further
    keyword is `eps`, which is ignored.

    >>> probs, uniforms = torch.tensor([[0.125, 0.5, 0.125, 0.25]]), torch.tensor([[0.0625], [0.75], [0.5]])
    >>> top_k_top_p_sampling_from_probs(probs, uniforms, 2, 0.625)[0].tolist()
    [1]
    >>> top_k_top_p_sampling_from_probs(probs, uniforms, 2, 0.625, "joint")[0].tolist()
    [3]
    """
    op = "top_k_top_p_sampling_from_probs"
    _require_order(op, filter_apply_order, kwargs)
    return _reject(op, probs, uniform_samples, filter_apply_order, top_k=top_k, top_p=top_p)


@entry()
def top_k_top_p_sampling_from_logits(
    logits: torch.Tensor,
    uniform_samples: torch.Tensor,
    top_k: Setting,
    top_p: Setting,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    **kwargs: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`top_k_top_p_sampling_from_probs` on the softmax of `logits`, which is never stored.

    >>> logits, uniforms = torch.tensor([[1.0, 3.0, 2.0]]), torch.tensor([[0.75]])
    >>> top_k_top_p_sampling_from_logits(logits, uniforms, 2, 0.9)
    (tensor([2], dtype=torch.int32), tensor([True]))
    """
    op = "top_k_top_p_sampling_from_logits"
    _require_order(op, filter_apply_order, kwargs)
    return _reject(op, logits, uniform_samples, filter_apply_order, logits=True, top_k=top_k, top_p=top_p)


def _require_order(op: str, order: str, keywords: dict[str, float]) -> None:
    if order not in ("top_k_first", "joint"):
        raise ValueError(f"{op}: filter_apply_order must be 'top_k_first' or 'joint', not {order!r}")
    if unknown := sorted(keywords.keys() - {"eps"}):
        raise TypeError(f"{op}() got an unexpected keyword argument {unknown[0]!r}")
