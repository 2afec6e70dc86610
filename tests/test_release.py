"""The examples and the manual of the last release run unchanged on today's code."""

import re
import runpy
import subprocess

import pytest

from tests.test_docs import ROOT, code, scratch  # noqa: F401

RELEASE = "9e37466"
PAGES = [
    "README.md",
    "docs/choosing.md",
    "docs/devices.md",
    "docs/families.md",
    "docs/minibatch.md",
    "docs/svi.md",
    "docs/workflow.md",
]
EXAMPLES = [
    "examples/count_series.py",
    "examples/glmm.py",
    "examples/gp_classification.py",
    "examples/mixture.py",
    "examples/own_family.py",
    "examples/two_processes.py",
]

pytestmark = pytest.mark.accuracy


def git(*arguments):
    command = ["git", "-C", ROOT, *arguments]
    return subprocess.run(command, capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the release's manual and examples, and none of its code."""
    try:
        paths = "README.md", "docs", "examples"
        names = git("ls-tree", "-r", "--name-only", RELEASE, *paths).decode().split()
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a history that holds commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(git("show", f"{RELEASE}:{name}"))
    return folder


def test_no_page_or_example_is_left_out(release):
    pages = {page for page in release.rglob("*.md") if code(page)}
    assert pages == {release / name for name in PAGES}
    assert set(release.rglob("*.py")) == {release / name for name in EXAMPLES}


@pytest.mark.parametrize("page", PAGES)
def test_code_blocks_run(release, page, tmp_path, capsys):
    script = tmp_path / "page.py"
    script.write_text(code(release / page))
    runpy.run_path(str(script))
    assert not re.search("Verdict: (doubtful|bad)", capsys.readouterr().out)


@pytest.mark.parametrize("example", EXAMPLES)
def test_examples_run(release, example, capsys):
    runpy.run_path(str(release / example), run_name="__main__")
    assert "Verdict:" in capsys.readouterr().out
