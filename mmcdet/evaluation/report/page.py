"""report.html: one file, with no script and nothing to fetch."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from mmcdet.evaluation.report import pictures, verdict
from mmcdet.evaluation.report.gallery import Findings, Gallery
from mmcdet.evaluation.report.matching import match
from mmcdet.evaluation.report.mistakes import Mistakes
from mmcdet.evaluation.report.plots import precision_recall_plot, training_plot
from mmcdet.modeling.illustration import PALETTE
from mmcdet.utils.files import replacing


@dataclass
class Section:
    """What the page says of a test set with boxes, beyond its results."""

    headline: str
    metric: str
    ranked: list[str]  # classes, weakest first
    test_boxes: dict[str, int]
    advice: dict[str, str]  # for the weakest classes
    plot: str = ""
    threshold_note: str = ""
    galleries: list[pictures.Gallery] = field(default_factory=list)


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
    shown, stage_ends = kept or list(results)[-1], stage_ends or {}
    findings = {own.dataset.name: own for own in galleries if isinstance(own, Findings)}
    sections = {
        name: _section(
            {row: own[name] for row, own in results.items() if name in own},
            shown,
            findings.get(name),
        )
        for name, result in results[shown].items()
        if "bbox" in result
    }
    page = _template().render(
        title=title,
        results=results,
        final=results[shown],
        kept=kept,
        sections=sections,
        galleries=[own for own in galleries if not isinstance(own, Findings) and own.pictures],
        training_plot=training_plot(metrics, list(stage_ends.values())),
        stage_ends=stage_ends,
        config=config,
    )
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _section(rows: Mapping[str, verdict.Result], shown: str, findings: Findings | None) -> Section:
    result = rows[shown]
    categories = findings.dataset.categories if findings else []
    test_boxes = {category["name"]: category["boxes"] for category in categories}
    test_boxes |= {name: row["test_boxes"] for name, row in result.get("diagnosis", {}).items()}
    weakest = verdict.weakest_classes(result, test_boxes)
    section = Section(
        verdict.headline(rows, shown),
        verdict.main_metric(result),
        verdict.ranked_classes(result),
        test_boxes,
        {name: verdict.advice(result, name, test_boxes.get(name)) for name in weakest},
    )
    if findings:
        _add_findings(section, findings)
    return section


def _add_findings(section: Section, findings: Findings) -> None:
    dataset, names = findings.dataset, findings.dataset.class_names
    matching = match(dataset, findings.detections, findings.protocol)
    if not len(matching.found):
        section.headline += " It found nothing that counts on these pictures."
    elif curves := {names[label]: curve for label, curve in matching.precisions().items()}:
        weakest = [name for name in section.advice if name in curves]
        section.plot = precision_recall_plot(curves, dataset.novel, weakest)
    threshold, origin = findings.threshold, findings.threshold_origin
    if threshold is None:  # the break-even point suits scores on any scale
        threshold = float(min(matching.found.scores[: len(matching.truth)], default=0))
        origin = "the lowest that lets through about as many finds as there are true boxes"
    section.threshold_note = (
        f"The pictures below use the threshold {threshold:.2f}, which is {origin}."
    )
    section.galleries = Mistakes(dataset, matching, threshold, [*section.advice]).galleries()


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["heat_url"] = pictures.heat_url
    limits = {"low_share": verdict.LOW_SHARE, "few_test_boxes": verdict.FEW_TEST_BOXES}
    return environment.get_template("page.html", globals={"palette": PALETTE, **limits})
