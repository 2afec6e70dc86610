"""The manual's code blocks and the examples run as they stand."""

import re
import runpy
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))


def code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def case(path):
    marks = () if path.name == "README.md" else pytest.mark.slow
    return pytest.param(path, id=path.name, marks=marks)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if code(page)])
def test_code_blocks_run(page, tmp_path, capsys):
    script = tmp_path / "page.py"
    script.write_text(code(page))
    runpy.run_path(str(script))
    assert not re.search("Verdict: (doubtful|bad)", capsys.readouterr().out)


@pytest.mark.parametrize("example", [case(path) for path in EXAMPLES])
def test_examples_run(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert "Verdict:" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_names_everything_public():
    import cvi

    text = (ROOT / "docs" / "api.md").read_text()
    members = [*vars(cvi.Fit), *cvi.Fit.__annotations__, *cvi.CVI.__annotations__]
    names = [name for name in (*cvi.__all__, *members) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
