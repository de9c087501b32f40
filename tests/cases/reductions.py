"""Reductions along the ragged axis, and over all real values."""

from tests.cases._case import each

CASES = [
    *each("x.sum(1); xt.sum((1, 2), keepdim=True); ids.sum(1)"),
    *each("x.sum(); x.mean(); x.norm(); x.prod(); (x > 0).all(); x.dist(y); x.mean((0, 1))", joined=True),
    *each(
        "x.std(); x.var(False); x.max(); x.argmin(); x.amax((1, 0), keepdim=True); xt.var((0, 2))",
        joined=True,
        min_len=2,
    ),
]
