"""Contests with FlashInfer, printed one to a line."""

import functools
import importlib
import importlib.util
import traceback
from collections.abc import Callable
from typing import Any

from benchmarks import contest
from benchmarks.case import Peer

RIVAL = "flashinfer"


@functools.cache
def flashinfer(device: str) -> Any:
    """The package, or None if it cannot run here."""
    if device != "cuda" or importlib.util.find_spec(RIVAL) is None:
        return None
    try:
        return importlib.import_module(RIVAL)
    except Exception:
        traceback.print_exc()
        return None


def rivals(device: str, **ways: Callable[[Any], Peer]) -> dict[str, Callable[[], Peer]]:
    """A contender for each way to make the call, which is set up from the package. The fastest is the rival."""
    if (package := flashinfer(device)) is None:
        return {}
    return {f"{RIVAL}: {way}": functools.partial(set_up, package) for way, set_up in ways.items()}


def measure(each: contest.Contest, device: str) -> dict[str, Any]:
    """A wrong answer of ours is not timed, but the rest of the table is."""
    try:
        return {**contest.measure(each, device), "floor_bar": each.floor_bar}
    except Exception as error:
        traceback.print_exc()
        times = {"ours": "wrong" if isinstance(error, AssertionError) else "fails"}
        return {"contest": each.name, "bar": each.bar, "times": times, "errors": {"ours": repr(error)}}


def ratio(record: dict[str, Any], other: str) -> float | None:
    ours, theirs = record["times"]["ours"], record["times"].get(other)
    return ours / theirs if isinstance(ours, float) and isinstance(theirs, float) else None


def cell(value: float | str | None, width: int = 9, digits: int = 1) -> str:
    return f"{value:{width}.{digits}f}" if isinstance(value, (int, float)) else f"{value or '':>{width}}"


def heading(part: str, device: str) -> str:
    package = flashinfer(device)
    peer = f"FlashInfer {package.__version__}" if package else "FlashInfer, which is absent"
    columns = ("ours", "floor", "ratio", "bar", "peer", "ratio", "bar", "torch", "no host", "peer")
    return f"{f'{part} (peer: {peer})':54}{''.join(map(cell, columns))}"


def line(record: dict[str, Any]) -> str:
    times, cells, notes = record["times"], [cell(record["times"]["ours"])], []
    for other, bar in (("floor", record.get("floor_bar")), (RIVAL, record["bar"])):
        found = ratio(record, other)
        cells += [cell(times.get(other)), cell(found, digits=2), cell(found and bar, digits=2)]
        if found and bar and found > bar:
            notes.append("over the bar" if other == "floor" else "behind the peer")
    errors = "".join(f"\n    {name}: {error[:200]}" for name, error in record["errors"].items())
    cells += [cell(times.get("torch")), *(cell(record.get("on_device", {}).get(name)) for name in ("ours", RIVAL))]
    return f"{record['contest']:54}{''.join(cells)}  {', '.join(notes)}".rstrip() + errors
