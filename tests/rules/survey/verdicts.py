"""What the last full survey found for each operator and module. The operator page is written from it."""

import json
from pathlib import Path

PATH = Path(__file__).with_suffix(".json")
TORCH = "2.13."  # the release whose samples it records
KINDS = ("by groups", "two axes by groups", "at once", "refused")


def read():
    return json.loads(PATH.read_text(encoding="utf-8"))


def write(verdicts):
    PATH.write_text(json.dumps(verdicts, indent=0, sort_keys=True) + "\n", encoding="utf-8")


def summary(outcomes):
    """Only an operator that runs in no form is refused outright. None if torch takes no sample as a batch."""
    return next((verdict for verdict in KINDS if verdict in outcomes), None)
