"""ODinW: one checkpoint on many small data sets, zero-shot and after fine-tuning on each."""

import dataclasses
import functools
import logging
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmcdet.checkpoints.checkpoint import Checkpoint
from mmcdet.checkpoints.trained import TrainedModel, testing_overrides
from mmcdet.config import as_overrides, load_config, with_overrides
from mmcdet.data.builtin import odinw
from mmcdet.data.builtin.catalog import DataSpec, check_present, datasets_root
from mmcdet.evaluation.evaluate import evaluate_model
from mmcdet.evaluation.file_names import RESULTS
from mmcdet.evaluation.folder import EvaluationFolder
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import write_json
from mmcdet.utils.output_folder import OutputFolder, starts_with
from mmcdet.workflows.experiment import run_experiment

logger = logging.getLogger(__name__)

Splits = dict[str, DataSpec]
DATASETS_KEYS = {"DATASETS.TRAIN": "train", "DATASETS.TEST": "val"}


def find_sets(folders: Sequence[Path]) -> dict[str, Splits]:
    """Those of the 13 that are under $DETECTRON2_DATASETS/odinw, or else the folders given."""
    root = datasets_root() / "odinw"
    found = {name: root / path for name, path in odinw.FOLDERS.items() if (root / path).is_dir()}
    if folders:
        found = {folder.resolve().name: folder for folder in folders}
        if len(found) < len(folders):
            raise UserError("Two of the folders have one name. Rename one.")
    if not found:
        raise UserError(f"{root} has none of ODinW's sets. datasets/README.md gives the layout.")
    sets: dict[str, Splits] = {name: {} for name in found}
    for name, folder in found.items():
        protocol = "coco" if name in odinw.FOLDERS else ""  # the benchmark's sets keep its caps
        for split in odinw.SPLITS:
            images, boxes = odinw.split_files(name, folder, split)
            sets[name][split] = DataSpec(
                f"{name}_{split}", str(images), str(boxes), protocol=protocol
            )
    return sets


def summarise(scores: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
    """The mean is called ODinW-13 only if it is over exactly those sets."""
    is_whole = scores.keys() == odinw.FOLDERS.keys()
    title = "ODinW-13" if is_whole else f"mean of {len(scores)} set{'s' * (len(scores) > 1)}"
    mean = {key: statistics.mean(row[key] for row in scores.values()) for key in ("AP", "AP50")}
    return {"sets": dict(scores), title: mean}


def _recognise_summary(folder: Path) -> list[str]:
    return [RESULTS] * starts_with(folder / RESULTS, '{\n "zero-shot": {\n  "sets"')


def run_odinw(
    weights: Path,
    sets: Mapping[str, Splits],
    folder: Path,
    recipe: str | None,
    overrides: Sequence[str],
    resume: bool = False,
    overwrite: bool = False,
) -> None:
    """Without a fine-tuning `recipe`, only zero-shot."""
    check_present(s for own in sets.values() for s in (own.values() if recipe else [own["test"]]))
    output = OutputFolder(folder, "odinw", _recognise_summary)
    output.check([RESULTS])
    if not (resume or overwrite):
        output.check_unused()
    checkpoint = Checkpoint.read(weights)
    # Both scores are taken with the recipe's test settings, so that only the weights differ.
    cfg = load_config(recipe, overrides, base=checkpoint.model_settings(overrides))
    testing = testing_overrides(cfg)
    scores: dict[str, dict[str, Any]] = {"zero-shot": {}} | ({"fine-tuned": {}} if recipe else {})
    folders = {
        (mode, name): EvaluationFolder(folder / name / mode, weights, [splits["test"]])
        for mode in scores
        for name, splits in sets.items()
    }
    if distributed.is_main():
        output.record(RESULTS)

    def score(mode: str, name: str, path: Path) -> None:
        model = TrainedModel(path, testing)
        test = sets[name]["test"]
        evaluate = functools.partial(evaluate_model, model, [test])
        evaluation = folders[mode, name].fill(mode, evaluate)
        if distributed.is_main():
            result = evaluation.results[test.name]["bbox"]
            scores[mode][name] = {"AP": result["AP"], "AP50": result["AP50"], "weights": str(path)}

    for name, splits in sets.items():
        if recipe:
            run = folder / name / "training"
            data = {key: [dataclasses.asdict(splits[s])] for key, s in DATASETS_KEYS.items()}
            own = {"OUTPUT_DIR": str(run), "MODEL.WEIGHTS": str(weights), **data}
            results = run_experiment(with_overrides(cfg, as_overrides(own)), resume, overwrite)
            results = distributed.gather(results)[0]
            best = max(results, key=lambda stage: results[stage][splits["val"].name]["bbox"]["AP"])
            score("fine-tuned", name, run / best / "last.pth")
        score("zero-shot", name, weights)
    if distributed.is_main():
        summary = {mode: summarise(rows) for mode, rows in scores.items()}
        write_json(folder / RESULTS, summary, indent=1)
        for mode, result in summary.items():
            logger.info("\n%-28s %6s %6s", mode, "AP", "AP50")
            for name, row in (result.pop("sets") | result).items():
                logger.info("%-28s %6.1f %6.1f", name, row["AP"], row["AP50"])
