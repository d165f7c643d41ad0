"""docs/debugging.md shows what its code prints."""

import doctest
import re
import runpy
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/debugging.md").read_text("utf-8")


def joined_blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))


def test_the_page_shows_what_its_code_prints(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FERRULE_DEVICE", "cpu")
    (script := tmp_path / "page.py").write_text(joined_blocks("python"))
    runpy.run_path(str(script))
    shown, printed = joined_blocks("text"), capsys.readouterr().out
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
