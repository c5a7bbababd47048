"""report.html: one file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from PIL import Image

from mmcdet.evaluation.report.gallery import Gallery, data_url
from mmcdet.modeling.illustration import PALETTE
from mmcdet.utils.files import replacing

MOST_POINTS = 300


@dataclass
class Curve:
    """Coordinates run from 0 to 100, with y down."""

    name: str
    points: str
    low: float
    high: float
    last: float


def _curve(name: str, metrics: Sequence[Mapping[str, float]], num_steps: int) -> Curve:
    rows = np.array([(row["iteration"] + 1, row[name]) for row in metrics if name in row])
    rows = np.array(
        [part.mean(axis=0) for part in np.array_split(rows, min(len(rows), MOST_POINTS))]
    )
    steps, values = rows.T
    # The first steps' losses are often so large that they would flatten the rest.
    high = min(values.max(), 2 * np.quantile(values, 0.9)) or 1.0
    low = min(values.min(), 0.0)
    x, y = 100 * steps / num_steps, 100 * (high - values) / (high - low)
    points = " ".join(f"{a:.2f},{b:.2f}" for a, b in zip(x, y, strict=True))
    return Curve(name, points, low, high, values[-1])


def _heat_url(heat: torch.Tensor) -> str:
    """A veil that is dark where the heat is low, and glows where it is high."""
    level = heat.float().cpu().numpy()[..., None]
    cold, hot = np.array([10, 10, 60, 190]), np.array([255, 200, 0, 130])
    return data_url(Image.fromarray((cold + level * (hot - cold)).astype(np.uint8)), "png")


def write_report(
    path: Path,
    title: str,
    results: Mapping[str, Mapping[str, Any]],
    galleries: Sequence[Gallery],
    metrics: Sequence[Mapping[str, float]] = (),
    stage_ends: Mapping[str, int] | None = None,
    config: str = "",
    kept: str | None = None,
) -> None:
    """`results` has a results.json for each row of the score tables.

    The one that was `kept` is shown in full, or else the last.
    """
    stage_ends = stage_ends or {}
    num_steps = max([1, *stage_ends.values()])
    names = sorted(
        {name for row in metrics for name in row if "loss" in name or "accuracy" in name}
    )
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["heat_url"] = _heat_url
    page = environment.get_template("page.html").render(
        palette=PALETTE,
        title=title,
        results=results,
        final=results[kept or list(results)[-1]],
        kept=kept,
        galleries=[gallery for gallery in galleries if gallery.pictures],
        curves=[_curve(name, metrics, num_steps) for name in names],
        stage_ends=stage_ends,
        num_steps=num_steps,
        config=config,
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
