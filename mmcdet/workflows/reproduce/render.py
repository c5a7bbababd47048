"""A table's measured figures beside the paper's, as Markdown and CSV."""

import csv
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path

from mmcdet.data.builtin.catalog import resolve_spec
from mmcdet.evaluation.bootstrap import RESAMPLINGS, Figure, resampled_ap50, resampling_weights
from mmcdet.evaluation.detections import read_predictions
from mmcdet.utils.files import read_json, replacing
from mmcdet.workflows.reproduce.jobs import Cell
from mmcdet.workflows.reproduce.tables import Column, Row, Table

Cells = Mapping[tuple[str, str], Cell | None]  # by the names of the row and the column


def measure(by_seed: Sequence[Cells]) -> dict[tuple[str, str], Figure]:
    """Means over the seeds, of the cells whose jobs are done."""
    measured = list(map(_measure, by_seed))
    return {
        place: Figure.mean_of([own[place] for own in measured])
        for place in measured[0]
        if all(place in own for own in measured)
    }


def _measure(cells: Cells) -> dict[tuple[str, str], Figure]:
    figures, resampled = {}, {}
    for place, cell in cells.items():
        if cell is None or not (job := cell.jobs[-1]).results.exists():
            continue
        results = read_json(job.results)
        if (value := functools.reduce(operator.getitem, cell.keys, results)) is None:
            continue
        name, kind, metric = cell.keys
        is_coco = results[name].get("protocol", {}).get("metric") == "COCO AP"
        predictions = job.stage_folder / "predictions.json"
        if is_coco and job.cfg and predictions.exists() and (job.folder, kind) not in resampled:
            spec = resolve_spec(job.cfg.DATASETS.TEST[0])
            dataset, detections = read_predictions(predictions, spec)
            weights = resampling_weights(len(dataset.records))
            resampled[job.folder, kind] = resampled_ap50(dataset, detections, weights, kind)
        figures[place] = Figure(value, resampled.get((job.folder, kind), {}).get(metric))
    return figures


def _paper(table: Table, row: Row, column: Column) -> float | None:
    return row.paper[table.columns.index(column)] if row.paper else None


def _grid(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return ["| " + " | ".join(line) + " |" for line in lines]


def markdown(
    table: Table,
    columns: Sequence[Column],
    scale: str,
    by_seed: Sequence[Cells],
    figures: Mapping[tuple[str, str], Figure],
) -> str:
    def shown(value: Figure | float | None, style: str = ".1f") -> str:
        return "-" if value is None else format(value, style)

    header = ["", *(f"{column.name}, {side}" for column in columns for side in ("paper", "ours"))]
    scores = [
        [row.name + " (quoted)" * row.quoted]
        + [
            shown(v)
            for c in columns
            for v in (_paper(table, row, c), figures.get((row.name, c.name)))
        ]
        for row in table.rows
    ]
    own, changes = [row for row in table.rows if not row.quoted], []
    for above, row in itertools.pairwise(own):
        base = next((other for other in own if other.name == row.against), above)
        changes.append([f"{row.name}, less {base.name}"])
        for column in columns:
            theirs, before = (_paper(table, r, column) for r in (row, base))
            ours, earlier = (figures.get((r.name, column.name)) for r in (row, base))
            changes[-1] += [
                shown(None if theirs is None or before is None else theirs - before, "+.1f"),
                shown(ours - earlier if ours and earlier else None, "+.1f"),
            ]

    configs = ", ".join(dict.fromkeys(f"`{cell.config}`" for cell in by_seed[0].values() if cell))
    notes = [f"Ours are measured at the {scale} scale, with {configs}."]
    if scale != "full":
        notes.append(
            "The paper's are at full size, so only their order compares. Our AP is AP50, with "
            "novel classes for LVIS's rare ones, and base classes for the common and the frequent."
        )
    has_seeds = len(by_seed) > 1
    notes += [f"Each is a mean of {len(by_seed)} seeds."] * has_seeds
    if any(figure.interval for figure in figures.values()):
        notes.append(
            f"Brackets are 95% intervals from {RESAMPLINGS:,} resamplings of the test images"
            f"{' and the seeds' * has_seeds}, paired for differences."
        )
        notes += ["They leave out the spread between seeds."] * (not has_seeds)
    if any(row.quoted for row in table.rows):
        notes.append("Quoted rows are other methods' figures, as the paper gives them.")
    lines = [f"# {table.name}: {table.title}", "", *_grid(header, scores), ""]
    lines += [*_grid(["Difference", *header[1:]], changes), ""] if changes else []
    return "\n".join([*lines, " ".join([*notes, table.note]).strip(), ""])


def write_csv(
    path: Path, table: Table, columns: Sequence[Column], figures: Mapping[tuple[str, str], Figure]
) -> None:
    with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["row", "column", "quoted", "paper", "ours", "low", "high"])
        for row in table.rows:
            for column in columns:
                figure = figures.get((row.name, column.name))
                ours = [round(x, 2) for x in [figure.value, *figure.interval]] if figure else []
                names = map(_as_text, (row.name, column.name))
                writer.writerow(
                    [*names, row.quoted, _paper(table, row, column), *(ours + [""] * 3)[:3]]
                )


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
