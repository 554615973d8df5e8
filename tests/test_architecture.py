"""The package is laid out, and imports, as docs/architecture.md says."""

import ast
import collections
import functools
import graphlib
import re
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "autopar"
EVERYWHERE = {"errors", "locks", "torch_compat"}
ROWS = re.findall(r"^\| `(\w+)` \|[^|]*\|([^|]*)\|$", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
ALLOWED = {name: None if imports.strip() == "any" else set(re.findall(r"`(\w+)`", imports)) for name, imports in ROWS}


def _imports():
    """For each import: the file that makes it, and the dotted names that it takes."""
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                base = [*(parts[: -node.level] if node.level else ()), *filter(None, (node.module or "").split("."))]
                yield from ((file, [*base, alias.name]) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((file, alias.name.split(".")) for alias in node.names)


def _part(file):
    return file.relative_to(PACKAGE).with_suffix("").parts[0]


def test_the_table_lists_every_part():
    parts = {_part(file) for file in PACKAGE.rglob("*.py")}
    assert parts - EVERYWHERE - {"__init__", "__main__"} == set(ALLOWED)


def test_each_part_imports_what_the_table_says():
    found = {part: set() for part, allowed in ALLOWED.items() if allowed is not None}
    for file, names in _imports():
        part = _part(file)
        if names[0] == "autopar" and part in found and names[1] not in {part, *EVERYWHERE}:
            found[part].add(names[1])
    assert found == {part: ALLOWED[part] for part in found}
    assert found["ir"] == {"strategy"} and "runtime" not in found["passes"] and "passes" not in found["runtime"]


def test_no_folders_import_each_other_in_a_circle():
    imported = collections.defaultdict(set)
    for file, names in _imports():
        folder, target = file.parent, ROOT.joinpath(*names)
        while not target.is_dir():
            target = target.parent
        # A folder's own files may serve its subfolders, and join them.
        if names[0] == "autopar" and not (folder.is_relative_to(target) or target.is_relative_to(folder)):
            imported[folder].add(target)
    assert PACKAGE / "ir" in graphlib.TopologicalSorter(imported).static_order()


def test_a_class_name_has_one_meaning():
    trees = (ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py"))
    names = collections.Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert {name for name, count in names.items() if count > 1 and not name.startswith("_")} == set() != set(names)


def test_private_torch_modules_are_imported_in_one_place():
    torchs = [(_part(file), names) for file, names in _imports() if names[0] == "torch"]
    private = {part for part, names in torchs if any(n.startswith("_") or n == "experimental" for n in names)}
    assert private == {"torch_compat"}


@functools.cache
def _is_torchs_private_name(name):
    owners = (
        torch,
        torch.Tensor,
        nn.Module(),
        nn.LSTM(1, 1),
        torch.autograd,
        torch.distributed,
        torch.ops.aten.mm.default,
    )
    return re.match("_[A-Za-z]", name) and any(name in dir(owner) for owner in owners)


def test_private_attributes_of_torch_are_named_in_one_place():
    """Operators are known by their names in `aten`, whatever those start with."""
    found = set()
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            is_named = isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()")
            name = node.attr if is_named else node.value if isinstance(node, ast.Constant) else None
            if isinstance(name, str) and _is_torchs_private_name(name) and not hasattr(torch.ops.aten, name):
                found.add((file.relative_to(PACKAGE).parts[0], name))
    assert {(part, name) for part, name in found if part != "torch_compat"} == set() != found


def _anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)$", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (name or page.name)
            assert target.exists() and (not anchor or anchor in _anchors(target)), f"{page.name}: {name}#{anchor}"
