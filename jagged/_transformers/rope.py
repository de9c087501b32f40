"""The kinds of RoPE whose frequencies follow the longest sequence of a batch, by a model's configuration."""

from typing import Any

_KNOWN = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")


def _settings(config: Any) -> list[dict[str, Any]]:
    """One in all, or one for each kind of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [own for own in parameters.values() if isinstance(own, dict)] or [parameters]


def is_known(config: Any) -> bool:
    return all(own.get("rope_type") in _KNOWN for own in _settings(config))


def limits(config: Any) -> list[tuple[str, int]]:
    """Each kind that changes its frequencies, and the length beyond which it does."""
    return [
        (kind, own["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings)
        for own in _settings(config)
        if (kind := own.get("rope_type", "")) == "longrope" or "dynamic" in kind
    ]


def longest_fixed(config: Any) -> int | None:
    """None if there is no limit. At its limit itself, `"dynamic"` keeps the frequencies of an earlier, longer call."""
    return min((limit - (kind != "longrope") for kind, limit in limits(config)), default=None)
