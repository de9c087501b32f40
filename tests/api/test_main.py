import codecs
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jagged
import jagged.__main__ as demo

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def small_and_default_backend(monkeypatch):
    monkeypatch.setattr(demo, "REPEATS", 1)
    monkeypatch.setattr(demo, "CPU_POSITIONS", 4096)
    monkeypatch.setattr(demo, "GPU_POSITIONS", 4096)
    with jagged.backend(None):
        yield


@pytest.fixture
def text_file(tmp_path):
    def write(content):
        path = tmp_path / "text.txt"
        path.write_bytes(content)
        return str(path)

    return write


def test_the_command_runs_on_its_default_text(monkeypatch):
    monkeypatch.delenv("JAGGED_BACKEND", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "kernels"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside other workers, more threads only wait for each other
    done = subprocess.run([sys.executable, "-m", "jagged"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "the result and 4 gradients match" in done.stdout
    memory = dict(re.findall(r"^(jagged|padded) +[\d.]+ ms +([\d.]+) MiB$", done.stdout, re.MULTILINE))
    assert 0 < float(memory["jagged"]) < float(memory["padded"])


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (b"ab\nc", [b"ab", b"c"]),
        (b"x", [b"x"]),
        (b"\nab\n\n\nc\n", [b"", b"ab", b"", b"", b"c"]),
        (b"ab\r\n\r\nc\rd\r\n", [b"ab", b"", b"c", b"d"]),
        (codecs.BOM_UTF8 + "é\nc\n".encode(), ["é".encode(), b"c"]),
        ("é\r\nc\r\n".encode("utf-16"), ["é".encode(), b"c"]),
        (b"caf\xe9\n\x00\xff\x80\xc3", [b"caf\xe9", b"\x00\xff\x80\xc3"]),
    ],
    ids=["plain", "one byte", "blank lines", "CR and CRLF", "BOM", "UTF-16", "not UTF-8"],
)
def test_each_line_is_a_row(content, lines, text_file, capsys):
    path = text_file(content)
    assert list(demo.lines_of(path)) == lines
    assert demo.main([path]) == 0
    assert f"{len(lines)} rows, {sum(map(len, lines))} byte tokens" in capsys.readouterr().out


def test_a_huge_line_is_cut_and_reported(text_file, capsys):
    path = text_file(b"a" * 3_000_000 + b"\n" + b"b" * demo.MAX_LENGTH + b"\r\nend")
    assert [len(line) for line in demo.lines_of(path)] == [demo.MAX_LENGTH + 1, demo.MAX_LENGTH, 3]
    assert demo.main([path]) == 0
    assert "lines cut to 1,024 bytes: 1" in capsys.readouterr().out


def test_a_huge_file_is_capped_and_reported(text_file, capsys):
    assert demo.main([text_file(b"abc\n" * 100_000)]) == 0
    assert "only the first 1,024 lines" in capsys.readouterr().out


def test_a_late_long_line_cannot_inflate_the_padded_batch():
    rows, notes = demo.take_batch([b"a"] * 100 + [b"b" * 1000], 4096)
    assert rows == [b"a"] * 100
    assert len(notes) == 1


@pytest.mark.parametrize(
    "content", [b"", b"\n\r\n", codecs.BOM_UTF8, b"\n" * 5000 + b"late"], ids=["empty", "blank", "BOM", "blank batch"]
)
def test_a_file_without_text_is_refused(content, text_file, capsys):
    with pytest.raises(SystemExit, match="2"):
        demo.main([text_file(content)])
    assert "found no text in" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["missing.txt", "."])
def test_an_unreadable_path_is_refused(name, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        demo.main([str(tmp_path / name)])
    assert "cannot read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda result: result + 1, "the result"),
        (lambda result: result * torch.nan, "the result"),
        (lambda result: result[1:], "the result"),
        (lambda result: 2 * result - result.detach(), "the gradient of table"),
    ],
    ids=["values", "NaN", "shape", "gradients alone"],
)
def test_a_wrong_answer_fails_the_run(spoil, named, text_file, monkeypatch, capsys):
    step = demo.jagged_step
    monkeypatch.setattr(demo, "jagged_step", lambda *args: spoil(step(*args)))
    assert demo.main([text_file(b"ab\nc\n")]) == 1
    assert f"differ in {named}" in capsys.readouterr().err


def test_memory_is_the_peak_and_not_the_sum():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def allocate_in_turn():
        for size in (1 << 16, 1 << 18, 1 << 17):
            torch.empty(size, dtype=torch.uint8, device=device)

    assert demo.peak_bytes(allocate_in_turn, device) == 1 << 18
