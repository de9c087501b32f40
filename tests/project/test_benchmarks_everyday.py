"""The everyday lines run, and their check of the answers can fail."""

import pytest

import jagged
from benchmarks import __main__ as runner
from benchmarks import everyday

SHRUNKEN = ["--device", "cpu", "--shrink", "128"]


def test_every_line_is_right(capsys, monkeypatch):
    monkeypatch.setattr(everyday, "_compiled", lambda function: function)
    for part in everyday.TABLES:
        runner.main([part, *SHRUNKEN])
    assert "geometric mean of 21 wall ratios" in capsys.readouterr().out


@pytest.mark.parametrize("spoil", [lambda x: x * 1.1, lambda x: x.detach() + (x - x.detach()) * 1.1])
def test_a_wrong_result_or_gradient_is_not_timed(spoil, monkeypatch):
    line = everyday.Line(lambda x, _: spoil(x) if isinstance(x, jagged.JaggedTensor) else x * 1)
    monkeypatch.setitem(everyday.LINES, "spoilt", line)
    with pytest.raises(SystemExit, match="no right answer for: spoilt"):
        runner.main(["everyday", "--only", "spoilt", *SHRUNKEN])
