"""Libraries beyond torch are imported only when a feature needs them."""

import subprocess
import sys

import pytest

from jagged._base import optional


def test_a_missing_library_says_what_to_install():
    with pytest.raises(
        ModuleNotFoundError, match=r"to_arrow needs absent_lib\. Run `pip install absent_lib`.*\[arrow\]"
    ):
        optional.require("absent_lib.compute", "arrow", "to_arrow")


def test_a_library_that_lacks_a_dependency_reports_that(tmp_path, monkeypatch):
    (tmp_path / "needy_lib.py").write_text("import absent_lib")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="No module named 'absent_lib'"):
        optional.require("needy_lib", "arrow", "to_arrow")


def test_importing_the_package_brings_in_no_extra():
    script = "import sys, jagged; print(sorted({'hypothesis', 'pandas', 'pyarrow', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"
