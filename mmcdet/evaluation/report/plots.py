"""The report's plots, as SVG to put in the page."""

import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmcdet.evaluation.bootstrap import RECALLS
from mmcdet.evaluation.report.pictures import shortened
from mmcdet.modeling.illustration import PALETTE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS, MOST_DOTS = 300, 30
MOST_FAINT_CURVES = 100
WIDTH = 11.5  # inches, as are the margins
LEFT, RIGHT, TOP, BOTTOM = 0.65, 0.15, 0.35, 0.5
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # the browser sets the text, and has fonts for every script
    "svg.hashsalt": "mmcdet",  # the same ids each time
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # spares measuring every tick
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6eaf0",
    "legend.frameon": False,
}


def precision_recall_plot(
    curves: Mapping[str, np.ndarray], novel: Sequence[str], weakest: Sequence[str]
) -> str:
    """`curves` has each class's precision at RECALLS, in percent."""
    groups = {"all classes": list(curves)}
    if rare := [name for name in novel if name in curves]:
        groups |= {"novel": rare, "base": sorted(curves.keys() - set(rare))}
    means = {
        group: np.mean([curves[name] for name in names], axis=0)
        for group, names in groups.items()
        if names
    }
    panels = {"Mean over classes": means}
    if weakest:
        panels["Weakest classes"] = {name: curves[name] for name in weakest}

    def draw(all_axes: Sequence["Axes"]) -> None:
        if len(curves) <= MOST_FAINT_CURVES:
            all_axes[0].plot(100 * RECALLS, np.transpose([*curves.values()]), c="#d8dde5", lw=0.6)
        for axes, (title, own) in zip(all_axes, panels.items(), strict=True):
            lines = [
                axes.plot(100 * RECALLS, curve, color=colour)[0]
                for curve, colour in zip(own.values(), PALETTE, strict=False)
            ]
            axes.legend(lines, [*map(shortened, own)], loc="upper left", bbox_to_anchor=(1, 1))
            axes.set(title=title, xlabel="Recall, %", ylabel="Precision, %", xlim=(0, 100))
            top = 100 if own is means else np.max([*own.values()], initial=10)  # or they lie flat
            axes.set(ylim=(-0.02 * top, 1.02 * top))

    return _svg(draw, len(panels), columns=2, height=3.3, right=2.2)


def training_plot(metrics: Sequence[Mapping[str, float]], stage_ends: Sequence[int]) -> str:
    """Empty if there is nothing to plot."""
    points = defaultdict(list)
    for row in metrics:
        for name, value in row.items():
            is_plotted = _is_score(name) or "loss" in name or "accuracy" in name
            if is_plotted and value is not None and math.isfinite(value):
                points[name].append((row["iteration"] + 1, value))
    names = sorted(points, key=lambda name: (not _is_score(name), name != "total_loss", name))
    if not names:
        return ""
    last_step = max([1, *stage_ends, *(points[name][-1][0] for name in names)])

    def draw(all_axes: Sequence["Axes"]) -> None:
        for axes, name in zip(all_axes, names, strict=True):
            parts = np.array_split(np.array(points[name]), min(len(points[name]), MOST_POINTS))
            steps, values = np.transpose([part.mean(axis=0) for part in parts])
            marker = "." if len(steps) <= MOST_DOTS else ""
            axes.plot(steps, values, color=PALETTE[_is_score(name)], marker=marker, linewidth=1.2)
            for end in stage_ends[:-1]:
                axes.axvline(end, color="#98a2b3", linestyle="--", linewidth=0.8)
            # The first steps' losses are often so large that they would flatten the rest.
            usual = 2 * np.quantile(values, 0.9) if "loss" in name else np.inf
            top = 1.05 * max(min(values.max(), usual), 0) or 1
            axes.set(title=shortened(name), xlabel="Step")
            axes.set(xlim=(0, 1.02 * last_step), ylim=(min(values.min(), 0), top))
            axes.locator_params(axis="x", nbins=3, integer=True)
            axes.locator_params(axis="y", nbins=3)

    return _svg(draw, len(names), columns=4, height=2.1)


def _is_score(name: str) -> bool:
    return re.search(r"/AP[^/]*$", name) is not None


def _svg(
    draw: Callable[[Sequence["Axes"]], None],
    count: int,
    columns: int,
    height: float,
    right: float = RIGHT,
) -> str:
    """Margins are fixed, because a layout engine would draw everything twice more."""
    import matplotlib.style  # slow to import, and only the first rank writes a report
    from matplotlib.figure import Figure

    rows, width, text = math.ceil(count / columns), WIDTH / columns, io.StringIO()
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure, all_axes = Figure((WIDTH, rows * height)), []
        for row, column in (divmod(index, columns) for index in range(count)):
            left, bottom = column * width + LEFT, (rows - 1 - row) * height + BOTTOM
            inches = np.array([left, bottom, width - LEFT - right, height - TOP - BOTTOM])
            axes = figure.add_axes(tuple(inches / np.tile(figure.get_size_inches(), 2)))
            axes.xaxis.set_label_coords(0.5, -0.28 / inches[3])
            all_axes.append(axes)
        draw(all_axes)
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text, format="svg", metadata=no_metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]
