"""Checks of the imports between modules, including those inside functions."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("bfal_core", "ml_backend", "label_config")
    for path in (ROOT / package).rglob("*.py")
}


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


IMPORTS = {module: set(iter_imports(path)) & MODULES.keys() for module, path in MODULES.items()}


def test_the_learner_imports_nothing_of_the_backend():
    used = {
        name for module in IMPORTS if module.startswith("bfal_core") for name in IMPORTS[module]
    }
    assert {name.partition(".")[0] for name in used} == {"bfal_core"}


def test_there_are_no_import_cycles():
    assert set(TopologicalSorter(IMPORTS).static_order()) == MODULES.keys()


def read_layers():
    """Return the row of each package or module of ml_backend in the architecture's table."""
    text = (
        (ROOT / "docs/architecture.md").read_text().partition("### Layers")[2].partition("\n#")[0]
    )
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return {
        name: row
        for row, cell in enumerate(cells)
        for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)
    }


def get_packages(modules):
    return {module.split(".")[1] for module in modules if module.startswith("ml_backend.")}


def test_the_table_of_layers_lists_every_part_of_the_backend():
    assert read_layers().keys() == get_packages(MODULES)


def test_a_layer_imports_only_those_above_it_in_the_table():
    row = read_layers()
    upward = [
        f"{module} imports {used}"
        for module, imported in IMPORTS.items()
        for own in get_packages([module])
        for used in get_packages(imported) - {own}
        if row[used] >= row[own]
    ]
    assert upward == []


def test_the_files_that_the_pages_for_maintainers_name_exist():
    files = {"/" + path.relative_to(ROOT).as_posix() for path in MODULES.values()}
    files |= {
        f"/tests/{path.relative_to(ROOT / 'tests').as_posix()}"
        for path in ROOT.glob("tests/**/*.py")
    }
    text = "".join(
        (ROOT / "docs" / page).read_text() for page in ("architecture.md", "contributing.md")
    )
    named = set(re.findall(r"`([\w/]+\.py)`", text))
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
