"""Run the Python examples of the README and the docs. The blocks of a page share their variables."""

import doctest
import re
from pathlib import Path

import pytest

import jagged
import jagged.testing
from tests.rules import operators_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(text_of(page))], ids=lambda page: page.name)
def test_examples_do_what_they_show(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = text_of(page), {"__name__": "__main__"}
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with jagged.backend(None):
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start(2))
            if block[1] == "python":
                exec(compile("\n" * line + block[2], str(page), "exec"), names)
            else:
                session = doctest.DocTestParser().get_doctest(block[2], names, page.name, str(page), line)
                assert runner.run(session, clear_globs=False).failed == 0
                names = session.globs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", BLOCK.sub("", text_of(page)))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of(PAGES[0])] == []


def test_the_reference_names_every_public_function():
    reference = text_of(ROOT / "docs" / "reference.md")
    public = *jagged.__all__, *jagged.functional.__all__, *jagged.testing.__all__
    assert [name for name in public if name not in reference] == []


def test_the_serving_page_names_every_function():
    page = text_of(ROOT / "docs" / "serving.md")
    assert [name for name in jagged.serving.__all__ if f"`{name}`" not in page] == []


def test_the_list_of_operators_follows_the_table_of_cases():
    assert text_of(operators_page.PAGE) == operators_page.page(), "run `python -m tests.rules.operators_page`"
