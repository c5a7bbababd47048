"""Runs side by side: their configs, data and scores, and the classes that moved most."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from mmcdet.config import flatten, load_config
from mmcdet.data.builtin.catalog import DataSpec, resolve_spec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.evaluation import bootstrap
from mmcdet.evaluation.bootstrap import Figure
from mmcdet.evaluation.detections import read_predictions
from mmcdet.evaluation.evaluate import HEADLINE
from mmcdet.evaluation.file_names import RESULTS, prediction_files, recognise_scores
from mmcdet.evaluation.protocols import COCO_DETECTIONS
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json, read_text
from mmcdet.workflows.run_folder import CONFIG, START

CLASSES_SHOWN = 8
WIDEST_CELL = 60
UNSET = "(not set)"
NOT_COMPARED = {"OUTPUT_DIR", "weights", "predictions", "answered_by", "caveat"}
KINDS = {"bbox": "", "segm": "mask ", "masked_concepts": "teacher "}

type Entry = str | Mapping[str, Any]  # a data set, as a config names it
type Resampled = dict[tuple[str, str], np.ndarray]  # by "bbox" and a metric, or "class" and a name


class NoIntervals(Exception):
    """Its message says why."""


@dataclass
class Run:
    folder: Path
    results: dict[str, Any]
    settings: dict[str, Any] | None  # an evaluation has none

    @classmethod
    def read(cls, folder: Path) -> "Run":
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Give a run's or an evaluation's folder.")
        if not (folder / RESULTS).exists():
            fix = "Give a folder that `mmcdet train` or `mmcdet eval` wrote."
            if (folder / CONFIG).exists():
                fix = "Finish the run with `mmcdet train --resume`, or give a stage's folder."
            raise UserError(f"{folder} has no {RESULTS}. {fix}")
        results = read_json(folder / RESULTS)
        if not recognise_scores(folder):
            raise UserError(f"{folder / RESULTS} is not mmcdet's. Score again with `mmcdet eval`.")
        if not (folder / CONFIG).exists():
            return cls(folder, results, None)
        try:
            return cls(folder, results, flatten(yaml.safe_load(read_text(folder / CONFIG))))
        except (yaml.YAMLError, AttributeError) as error:
            raise UserError(f"{folder / CONFIG} is not a config. Restore or remove it.") from error

    def result_like(self, name: str, other: Mapping[str, Any]) -> str | None:
        """The name of its test set with the labels of `other`, or else with the same name."""
        digest = other["protocol"].get("labels_digest", UNSET)
        same = [n for n, r in self.results.items() if r["protocol"].get("labels_digest") == digest]
        return same[0] if same and name not in same else name if name in self.results else None

    def predictions(self, name: str) -> Path:
        if given := self.results[name]["protocol"].get("predictions"):
            return Path(given)
        file = prediction_files([n for n, result in self.results.items() if "bbox" in result])[name]
        for stage in reversed([START, *(self.settings or {}).get("STAGES", [])]):
            scores = self.folder / stage / RESULTS  # the kept model need not be the last
            if scores.exists() and read_json(scores) == self.results:
                return scores.with_name(file)
        return self.folder / file


def compare_runs(folders: Sequence[Path], labels: Entry | None = None) -> str:
    """`labels` gives the test set, for intervals where no run's config does."""
    runs = list(map(Run.read, folders))
    if labels:  # a mistake here is the user's to mend, unlike labels that have moved
        load_test_boxes(resolve_spec(labels))
    lines = [f"{_tag(index)}  {run.folder}" for index, run in enumerate(runs)]
    lines += ["", "Config", *_config_differences(runs)]
    for name, result in runs[0].results.items():
        names = [run.result_like(name, result) for run in runs]
        scored = {_tag(i): (runs[i], own) for i, own in enumerate(names) if own is not None}
        lines += [""] + [
            f"{_tag(index)} was not scored on {name}, but on {', '.join(run.results) or 'nothing'}."
            for index, run in enumerate(runs)
            if _tag(index) not in scored
        ]
        if len(scored) > 1:
            lines += _compare_scores(scored, [*filter(None, [labels]), *_test_sets(runs), name])
    if not runs[0].results:
        lines += ["", f"{runs[0].folder} had no test set, so there are no scores to compare."]
    # Names come from files, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def _tag(index: int) -> str:
    return f"#{index + 1}"


def _test_sets(runs: Sequence[Run]) -> Iterator[Entry]:
    for run in runs:
        for key, entries in (run.settings or {}).items():
            yield from entries if key.endswith("DATASETS.TEST") else ()


def _config_differences(runs: Sequence[Run]) -> list[str]:
    configs = {_tag(index): run.settings for index, run in enumerate(runs) if run.settings}
    lines = [f"  {run.folder} has no config." for run in runs if not run.settings]
    if len(configs) < 2:
        return lines
    # An older config lacks newer settings, which matters only where another has changed them.
    return lines + _differences(configs, flatten(yaml.safe_load(load_config().dump())))


def _differences(columns: Mapping[str, Mapping[str, Any]], usual: Mapping[str, Any]) -> list[str]:
    rows = []
    for key in sorted({key for own in columns.values() for key in own} - NOT_COMPARED):
        first, *others = (own.get(key, usual.get(key)) for own in columns.values())
        if any(other != first for other in others):
            cells = [flatten({key: _spread(own.get(key, UNSET))}) for own in columns.values()]
            for part in dict.fromkeys(part for cell in cells for part in cell):
                texts = [str(cell.get(part, UNSET)) or "(empty)" for cell in cells]
                rows += [[part, *texts]] if len(set(texts)) > 1 else []
    return _table(["", *columns], rows) if rows else ["  No difference."]


def _spread(value: Any) -> Any:
    """A list of data sets' mappings becomes a tree, so that only its changed fields are shown."""
    has_mappings = isinstance(value, list) and any(isinstance(item, Mapping) for item in value)
    return dict(enumerate(value)) if has_mappings else value


def _compare_scores(scored: Mapping[str, tuple[Run, str]], entries: Sequence[Entry]) -> list[str]:
    results = {tag: run.results[name] for tag, (run, name) in scored.items()}
    (first, (_, name)), *_ = scored.items()
    resampled, notes = _intervals(scored, entries) if "bbox" in results[first] else ({}, [])
    header = ["", *results, *(f"{tag} - {first}" for tag in results if tag != first)]

    def row(label: str, values: Sequence[float | None], key: tuple[str, str]) -> list[str]:
        base, *others = (
            None if value is None else Figure(value, resampled.get(tag, {}).get(key))
            for tag, value in zip(results, values, strict=True)
        )
        changes = [f"{other - base:+z.1f}" if base and other else "-" for other in others]
        return [label, *("-" if value is None else f"{value:.1f}" for value in values), *changes]

    scores = [
        row(prefix + key, [own.get(kind, {}).get(key) for own in results.values()], (kind, key))
        for kind, prefix in KINDS.items()
        for key, value in results[first].get(kind, {}).items()
        if value is not None and (key in HEADLINE or kind == "masked_concepts")
    ]
    facts = {tag: _facts(result) for tag, result in results.items()}
    lines = [f"Data and protocol on {name}", *_differences(facts, {}), ""]
    lines += [f"Scores on {name}, in percent", *_table(header, scores), *notes]
    lines += [f"  {tag}: {own['caveat']}" for tag, own in facts.items() if "caveat" in own]
    if "per_class" in results[first]:
        moved = [row(k, values, ("class", k)) for k, values in _most_moved([*results.values()])]
        lines += ["", f"Classes that moved most on {name}, by AP50"]
        lines += _table(header, moved) if moved else ["  None moved."]
    return lines


def _facts(result: Mapping[str, Any]) -> dict[str, Any]:
    """The protocol, and how much the model saw of the test classes."""
    facts = dict(result["protocol"])
    for key in ("training_boxes", "caption_mentions"):
        counts = [row.get(key) for row in result.get("diagnosis", {}).values()]
        if counts and None not in counts:
            facts[f"{key} of these classes"] = sum(counts)
    return facts


def _most_moved(results: Sequence[Mapping[str, Any]]) -> list[tuple[str, list[float | None]]]:
    ap50 = {
        name: [result.get("per_class", {}).get(name, {}).get("AP50") for result in results]
        for name, scores in results[0]["per_class"].items()
        if scores["AP50"] is not None
    }
    moves = {name: max(abs(v - own[0]) for v in own if v is not None) for name, own in ap50.items()}
    names = sorted(moves, key=moves.__getitem__, reverse=True)[:CLASSES_SHOWN]
    return [(name, ap50[name]) for name in names if round(moves[name], 1)]


def _intervals(
    scored: Mapping[str, tuple[Run, str]], entries: Sequence[Entry]
) -> tuple[dict[str, Resampled], list[str]]:
    """By tag, for the runs that can be paired with the first. Also notes for the reader."""
    (first, (first_run, first_name)), *others = scored.items()
    resampled: dict[str, Resampled] = {}
    notes: list[str] = []
    spec: DataSpec | None = None
    protocol = first_run.results[first_name]["protocol"]
    for tag, (run, name) in others:
        try:
            own = run.results[name]["protocol"]
            _check_can_pair(protocol, own)
            spec = spec or _find_labels(entries, protocol["labels_digest"])
            if first not in resampled:
                resampled[first] = _resample(first_run, first_name, spec)
            resampled[tag] = _resample(run, name, spec)
        except NoIntervals as reason:
            notes.append(f"  No intervals for {tag}: {reason}")
    if len(resampled) > 1:
        notes[:0] = [
            f"  Brackets are paired 95% intervals of AP50, from {bootstrap.RESAMPLINGS:,} "
            "resamplings of the test images.",
            "  One that includes 0 may be chance. They leave out the spread between seeds.",
        ]
    return resampled, notes


def _check_can_pair(*protocols: Mapping[str, Any]) -> None:
    digests = {protocol.get("labels_digest") for protocol in protocols}
    if None in digests:
        raise NoIntervals("an older folder does not record its labels. Score that model again.")
    if len(digests) > 1:
        raise NoIntervals(
            "it was scored on other labels than the first, or only one was scored with masks."
        )
    if other := {protocol.get("metric", "unknown") for protocol in protocols} - {"COCO AP"}:
        raise NoIntervals(f"they are computed only for COCO AP, and this is {min(other)}.")


def _find_labels(entries: Sequence[Entry], digest: str) -> DataSpec:
    for entry in entries:
        with contextlib.suppress(UserError):
            spec = resolve_spec(entry)
            if any(load_test_boxes(spec, masks).digest == digest for masks in (False, True)):
                return spec
    raise NoIntervals(
        "the test labels cannot be found, or have changed since. "
        "Give them with --dataset or --boxes, just as they were scored."
    )


def _resample(run: Run, name: str, spec: DataSpec) -> Resampled:
    result, path = run.results[name], run.predictions(name)
    try:
        dataset, detections = read_predictions(path, spec)
    except UserError as error:
        raise NoIntervals(f"the predictions cannot be read. {error}") from error
    cap = result["protocol"].get("cap_per_image_and_class", COCO_DETECTIONS)
    if not bootstrap.can_resample(dataset, detections, cap):
        raise NoIntervals("the pictures are too crowded to resample.")
    count = len(dataset.records)
    # The first row draws each image once, so it must give the recorded score.
    weights = np.vstack([np.ones(count, int), bootstrap.resampling_weights(count)])
    ap = bootstrap.resampled_class_ap50(dataset, detections, weights, cap=cap)
    means = bootstrap.group_means(dataset, ap)
    if not abs(means["AP50"][0] - (result["bbox"]["AP50"] or 0)) < 0.05:
        raise NoIntervals(f"{path} no longer gives the scores of {run.folder}. Score it again.")
    by_class = {("class", own): ap[1:, label] for label, own in enumerate(dataset.class_names)}
    return {("bbox", metric): own[1:] for metric, own in means.items()} | by_class


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """A very long cell pushes its own row along, so that no difference is cut off."""
    lines = [header, *rows]
    widths = [min(max(map(len, column)), WIDEST_CELL) for column in zip(*lines, strict=True)]
    return ["  " + "   ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
