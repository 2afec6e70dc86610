"""The manual's code blocks and the examples run as they stand."""

import re
import runpy
import warnings
from pathlib import Path

import jax
import matplotlib
import pytest

import cvi

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDE = [page for page in PAGES if page.parent.name == "guide"]
COMPARE = ROOT / "examples" / "compare.py"
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {COMPARE})


def code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def case(path):
    marks = () if path.name == "README.md" else pytest.mark.slow
    return pytest.param(path, id=path.name, marks=marks)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_warnings():
    with warnings.catch_warnings(action="error"):
        # `compare` of ArviZ 0.23 calls pandas in a deprecated way. Python hides that.
        warnings.filterwarnings("ignore", ".*inplace", DeprecationWarning, "arviz")
        yield


@pytest.fixture
def runs(monkeypatch):
    """For each `CVI.run`, what was compiled from then until the next."""
    compiled, run = [[]], cvi.CVI.run

    def counted(*args, **kwargs):
        compiled.append([])
        return run(*args, **kwargs)

    def listen(event, duration, **kwargs):
        if event.endswith("backend_compile_duration"):
            compiled[-1].append(kwargs["fun_name"])

    monkeypatch.setattr(cvi.CVI, "run", counted)
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield compiled
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if code(page)])
def test_code_blocks_run(page, tmp_path, capsys, request, runs):
    if page in GUIDE:
        request.getfixturevalue("no_warnings")
    script = tmp_path / "page.py"
    script.write_text(code(page))
    runpy.run_path(str(script))
    assert not re.search("Verdict: (doubtful|bad)", capsys.readouterr().out)
    if repeats := {"cross-validation": 4, "many-data-sets": 2}.get(page.stem):
        assert runs[-repeats:] == [[]] * repeats


@pytest.mark.slow
def test_a_comparison_gives_no_warning_and_its_folds_compile_once(no_warnings, runs):
    found = runpy.run_path(str(COMPARE), run_name="__main__")
    fits, folds = runs[1:4], runs[4:]
    assert all(fits), "The count sees nothing."
    assert folds[1:] == [[]] * 9
    evidence = {name: fit.log_evidence for name, fit in found["fits"].items()}
    assert found["best"] == max(evidence, key=evidence.get) == "slopes"
    loo = found["ranking"].filter(regex="^elpd(_loo)?$").iloc[0, 0]
    assert found["held_out"].sum() == pytest.approx(loo, abs=25)


@pytest.mark.parametrize("example", [case(path) for path in EXAMPLES])
def test_examples_run(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert "Verdict:" in capsys.readouterr().out


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


@pytest.mark.parametrize("page", [PAGES[0], *GUIDE], ids=lambda page: page.name)
def test_the_first_pages_avoid_our_own_words(page):
    text = re.sub(r"`.*?`|Bayes factor|factor model", "", prose(page))
    ours = r"\b(field|outer|arrow|border|factor|block|θ|q|start)s?\b"
    assert re.findall(ours, text) == []


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text()
    members = [*vars(cvi.Fit), *cvi.Fit.__annotations__, *cvi.CVI.__annotations__]
    names = [name for name in (*cvi.__all__, *members) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
