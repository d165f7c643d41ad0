"""The manual's code runs, its links lead somewhere, and it names all that is public."""

import re
import runpy
from pathlib import Path

import pytest

import ferrule as fr

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs_as_one_program(page, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_DEVICE", backend)
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}.py"
    script.write_text(code_of(page))
    runpy.run_path(str(script))["dev"].synchronize()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(PAGES.values())))
    names = {*fr.__all__, *fr.ir.__all__, *fr.ops.__all__}
    for public in map(vars(fr).get, fr.__all__):
        if isinstance(public, type) and not issubclass(public, Exception | fr.DType):
            names |= {name for name in dir(public) if not name.startswith("_")}
    assert names - words == set()


def test_the_chart_shows_the_tables():
    drawn = runpy.run_path(str(ROOT / "benchmarks/chart.py"))["draw"]()
    assert drawn == (ROOT / "docs/performance.svg").read_text()
