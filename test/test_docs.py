import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_parameter_page_matches_the_config():
    written = runpy.run_path(str(ROOT / "docs/write_parameters.py"))["render_page"]()
    assert (ROOT / "docs/parameters.md").read_text(encoding="utf-8") == written


@pytest.mark.usefixtures("encoder")
@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_example_finds_the_mug(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out.startswith("red mug (")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
