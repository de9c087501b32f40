"""Check every sample in every form, record the verdicts, and write the operator page."""

import argparse
import collections
import re
import sys

import torch

from tests.rules import operators_page
from tests.rules.survey import check, samples, verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the names in which this is found")
    pattern = parser.parse_args().pattern
    torch.set_num_threads(1)
    found, counts, wrong = verdicts.read() if pattern else {}, collections.Counter(), 0
    for subject in (each for each in samples.OPERATORS + samples.MODULES if re.search(pattern, each.name)):
        try:
            outcomes = collections.Counter(check.outcomes(subject))
        except AssertionError as error:
            print("wrong:", " ".join(str(error).split())[:400], flush=True)
            wrong += 1
            continue
        counts += outcomes
        found[subject.name] = verdicts.summary(outcomes)
    print(f"{wrong} wrong; calls: {dict(counts)}")
    if torch.__version__.startswith(verdicts.TORCH):
        verdicts.write({name: verdict for name, verdict in found.items() if verdict})
        operators_page.write()
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
