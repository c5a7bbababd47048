"""The folders show the design: docs/extending.md draws it."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted(path for name in ("mmcdet", "aligndet") for path in (ROOT / name).rglob("*.py"))
# A package imports from its own line and from later ones.
LAYERS = [
    ["__init__", "__main__", "cli"],
    ["benchmarks"],
    ["workflows"],
    ["engine", "evaluation", "inference"],
    ["checkpoints"],
    ["methods"],
    ["modeling"],
    ["losses", "data"],
    ["text"],
    ["config"],
    ["utils"],
]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}
APART = {("inference", "engine"), ("evaluation", "engine"), ("losses", "data")}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("package", DEPTH)
def test_imports_run_one_way(package):
    for path in SOURCES:
        own = path.relative_to(ROOT).with_suffix("").parts
        for other in imports_of(path) if own[:2] == ("mmcdet", package) else ():
            assert other[0] != "aligndet", path
            if other[0] == "mmcdet":
                assert DEPTH[other[1]] >= DEPTH[package], (path, other)
                assert (package, other[1]) not in APART, (path, other)


def test_every_package_has_a_layer():
    ours = (path.relative_to(ROOT).with_suffix("").parts for path in SOURCES)
    assert {parts[1] for parts in ours if parts[0] == "mmcdet"} == DEPTH.keys()


@pytest.mark.parametrize("method", ["mmc", "owl"])
def test_only_its_own_folder_imports_a_method(method):
    users = {
        path.parent.relative_to(ROOT).as_posix()
        for path in SOURCES
        if any(other[:3] == ["mmcdet", "methods", method] for other in imports_of(path))
        and path != ROOT / "mmcdet/methods/__init__.py"
    }
    assert users == {f"mmcdet/methods/{method}"}


def test_no_folder_is_crowded():
    modules = [*SOURCES, *(ROOT / "tests").rglob("*.py")]
    ((folder, count),) = Counter(p.parent for p in modules if p.stem != "__init__").most_common(1)
    assert count <= 13, folder
