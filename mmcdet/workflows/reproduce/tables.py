"""The files that describe tables: tables/*.yaml of our methods, and of packages that plug in."""

import importlib.util
import re
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from mmcdet.utils.errors import UserError

SCALES = ("full", "mini", "demo")


@dataclass(frozen=True)
class Column:
    name: str
    score: str  # in results.json, as bbox/AP50-novel
    benchmark: str = ""  # default: the row's, and then the table's
    stage: str = ""  # default: the row's, and then the config's last
    dataset: str = ""  # default: the row's, and then the config's own


@dataclass(frozen=True)
class Row:
    name: str
    paper: list[float | None] = field(default_factory=list)  # by column
    set: dict[str, Any] = field(default_factory=dict)  # config keys
    small: dict[str, Any] = field(default_factory=dict)  # more keys, at the mini and demo scales
    benchmark: str = ""
    stage: str = ""
    dataset: str = ""
    quoted: bool = False  # another method's, which is not run
    against: str = ""  # the row that differences are taken from; default: the one above


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    columns: list[Column]
    rows: list[Row]
    benchmarks: dict[str, dict[str, str]]
    benchmark: str = ""
    set: dict[str, Any] = field(default_factory=dict)
    note: str = ""


def table_files() -> dict[str, Path]:
    plugins = [entry.module for entry in metadata.entry_points(group="mmcdet.methods")]
    files = {}
    for package in ["mmcdet", *plugins]:
        spec = importlib.util.find_spec(package)  # importing a plug-in would load PyTorch
        pattern = "methods/*/tables/*.yaml" if package == "mmcdet" else "tables/*.yaml"
        paths = Path(spec.origin or "").parent.glob(pattern) if spec else ()
        for path in sorted(paths, key=_reading_order):
            if path.stem != "benchmarks":
                files[f"{package}/{path.stem}"] = path
    return files


def _reading_order(path: Path) -> tuple[bool, int, str]:
    return not path.stem.startswith("table"), int(re.sub(r"\D", "", path.stem) or 0), path.stem


def read_table(name: str) -> Table:
    path = table_files().get(name)
    if path is None:
        raise UserError(f"There is no table {name!r}. `mmcdet reproduce --list` shows them all.")
    content = yaml.safe_load(path.read_bytes())
    return Table(
        name=name,
        columns=[Column(title, **column) for title, column in content.pop("columns").items()],
        rows=[Row(str(title), **row) for title, row in content.pop("rows").items()],
        benchmarks=yaml.safe_load(path.with_name("benchmarks.yaml").read_bytes()),
        **content,
    )
