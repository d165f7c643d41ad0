"""The manual's code runs, its links lead somewhere, and it names all that is public."""

import doctest
import re
import runpy
from pathlib import Path

import pytest

import ferrule as fr
from ferrule import llm

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text("utf-8")
    for pattern in ("*.md", "docs/*.md", "examples/*.md")
    for page in sorted(ROOT.glob(pattern))
}


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL)


@pytest.fixture
def run(backend, tmp_path, monkeypatch):
    """Runs a page's Python as one program, and gives its globals."""
    monkeypatch.setenv("FERRULE_DEVICE", backend)
    monkeypatch.chdir(tmp_path)

    def run(page):
        if "import torch\n" in PAGES[page]:
            pytest.importorskip("torch")
        script = tmp_path / f"{page.stem}.py"
        script.write_text("\n".join(blocks(page, "python")))
        names = runpy.run_path(str(script))
        names["dev"].synchronize()
        return names

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_the_code_of_a_page_runs_as_one_program(page, run):
    run(page)


def test_the_readme_shows_what_its_code_prints_and_draws(run, capsys):
    readme = ROOT / "README.md"
    picture = run(readme)["explanation"].svg()
    shown, printed = "".join(blocks(readme, "text")), capsys.readouterr().out
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
    assert picture == (ROOT / "docs/explain.svg").read_text("utf-8")


def test_the_pytorch_page_shows_the_log_that_its_code_writes(run, capsys):
    pytest.importorskip("torch").compiler.reset()  # a tape that is kept would log nothing
    page = ROOT / "docs/torch.md"
    run(page)
    shown, printed = "".join(blocks(page, "text")), capsys.readouterr().out
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def test_the_pytorch_page_names_all_that_is_public():
    pytest.importorskip("torch")
    import ferrule.torch

    page = PAGES[ROOT / "docs/torch.md"]
    assert [name for name in ferrule.torch.__all__ if f"`ferrule.torch.{name}" not in page] == []


def test_the_tutorial_has_the_kernels_that_the_benchmark_times():
    example = (ROOT / "examples/tiles.py").read_text("utf-8")
    kernels = re.findall(r"^@fr.kernel.*?\n\n\n", example, re.MULTILINE | re.DOTALL)
    assert [kernel in PAGES[ROOT / "docs/tiles.md"] for kernel in kernels] == [True, True]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_files_that_a_page_names_exist(page):
    folders = "csrc|kernels|python|tests|benchmarks|examples|docs"
    paths = re.findall(rf"`((?:{folders})/[\w./]*)`", PAGES[page])
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", PAGES[page])  # code has `kernel[n](x)`
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = (page.parent / path).resolve() if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


# What the manual calls an instance of a class, as in `dev.zeros`.
INSTANCES = {
    "Binder": "b",
    "Buffer": "buf",
    "CommandBuffer": "cb",
    "Device": "dev",
    "DType": "dtype",
    "Event": "ev",
    "IndirectCommandBuffer": "icb",
    "Kernel": "kernel",
    "Model": "model",
    "NativeTensor": "t",
    "Pipeline": "pipeline",
    "Profile": "p",
    "Program": "program",
    "QuantTensor": "q",
    "Stream": "stream",
    "Submitted": "work",
    "Tape": "tape",
    "Tensor": "t",
}


def inline_code(text):
    return re.findall(r"`([^`]+)`", re.sub(r"(?ms)^```.*?^```", "", text))


def subjects(text):
    """The names with which a piece of inline code starts."""
    return {re.match(r"\w*", code)[0] for code in inline_code(text)}


def undocumented():
    """The public names that the manual's prose does not give as code, with their owner."""
    manual = "\n\n".join(PAGES.values())
    qualified = set(re.findall(r"\b(?=(\w+\.\w+))", " ".join(inline_code(manual))))
    types = {name: value for name in fr.__all__ if isinstance(value := getattr(fr, name), type)}
    # A type is known by its name alone, and so is a name of `ir` or `ops` on that module's page.
    missing = {
        f"{owner}.{name}"
        for owner, module, known in [
            ("fr", fr, {"ir", "ops", *types} & subjects(manual)),
            ("ir", fr.ir, subjects(PAGES[ROOT / "docs/ir.md"])),
            ("llm", llm, set()),
            ("ops", fr.ops, subjects(PAGES[ROOT / "docs/ops.md"])),
        ]
        for name in {*module.__all__} - known
    } - qualified

    passages = re.split(r"\n\n|\n(?=\|)", manual)  # paragraphs and the rows of tables
    for cls in fr.ir.Program, llm.Model, llm.Stream, *types.values():
        if issubclass(cls, Exception) or isinstance(cls, fr.DType):
            continue
        # A record's fields may be listed in a passage that names their class.
        beside = "\n".join(passage for passage in passages if f"`{cls.__name__}" in passage)
        listed = set(re.findall(r"\w+", " ".join(inline_code(beside))))
        fields = set(getattr(cls, "__dataclass_fields__", ()))
        for name in {*dir(cls), *fields} - {*dir(type)} - (fields & listed):
            classes = [base.__name__ for base in cls.__mro__ if base is cls or hasattr(base, name)]
            owners = {*classes, *filter(None, map(INSTANCES.get, classes))}
            if not name.startswith("_") and not qualified & {f"{o}.{name}" for o in owners}:
                missing.add(f"{cls.__name__}.{name}")
    return missing


def test_every_public_name_is_in_the_manual():
    assert sorted(undocumented()) == []


def test_a_name_that_the_manual_has_only_as_a_word_or_for_another_owner_is_missed(monkeypatch):
    before = undocumented()
    added = {"Tape.optimize", "Tape.save", "Tensor.commit", "Event.done", "Stats.level"}
    for name in added:
        owner, member = name.split(".")
        monkeypatch.setattr(getattr(fr, owner), member, None, raising=False)
    for module in fr, fr.ops:
        monkeypatch.setattr(module, "commit", print, raising=False)
        monkeypatch.setattr(module, "__all__", [*module.__all__, "commit"])
    assert undocumented() - before == added | {"fr.commit", "ops.commit", "NativeTensor.commit"}


def test_the_chart_shows_the_tables():
    drawn = runpy.run_path(str(ROOT / "benchmarks/chart.py"))["draw"]()
    assert drawn == (ROOT / "docs/performance.svg").read_text()
