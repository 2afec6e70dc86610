"""The layout of the package: the direction of its imports."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in (ROOT / "cvi").rglob("*.py")
}


def imports(module):
    """The modules of ours that one imports, at any depth of its code."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import."
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found & FILES.keys()


def test_imports_point_down_the_table_of_the_manual():
    page = (ROOT / "docs" / "architecture.md").read_text()
    table = page.split("| package | job |")[1].split("\n\n")[0]
    order = re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)
    assert set(order) == {name.split(".")[1] for name in FILES if "." in name}

    def level(module):
        return order.index(module.split(".")[1]) if "." in module else -1

    upward = [(a, b) for a in FILES for b in imports(a) if level(b) < level(a)]
    assert upward == []


def test_the_graphs_rooms_lean_only_on_its_core():
    rooms = "read", "analyse", "linearize", "check"

    def room(module):
        return next((x for x in rooms if module.startswith(f"cvi.graph.{x}")), None)

    inside = [x for x in FILES if x.startswith("cvi.graph") and room(x) != "check"]
    assert [
        (a, b) for a in inside for b in imports(a) if room(b) not in (None, room(a))
    ] == []


def test_no_modules_import_each_other_in_a_circle():
    order = TopologicalSorter({module: imports(module) for module in FILES})
    assert set(order.static_order()) == set(FILES)


def test_every_package_says_its_job():
    packages = (path for path in FILES.values() if path.name == "__init__.py")
    assert [
        x for x in packages if not ast.get_docstring(ast.parse(x.read_text()))
    ] == []
