"""A whole run: every stage, its scores, the final model and the report."""

import logging
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from mmcdet.checkpoints.imagenet import read_imagenet_weights
from mmcdet.checkpoints.trained import TrainedModel, testing_overrides
from mmcdet.config import as_overrides, flatten, room_for, stage_config, with_overrides
from mmcdet.data.builtin.catalog import DataSpec, resolve_spec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.data.files.images import UnreadableImage
from mmcdet.data.records import Dataset
from mmcdet.data.samples import read_record_image
from mmcdet.data.sources import check_inputs
from mmcdet.engine.progress import read_metrics
from mmcdet.engine.stages import Stage, has_steps_left, plan_stages, run_stages, write_final_model
from mmcdet.engine.trainer import Trainer
from mmcdet.evaluation.evaluate import Evaluation, evaluate_model
from mmcdet.evaluation.folder import EvaluationFolder
from mmcdet.evaluation.protocols import COCO_DETECTIONS, crowded_cap, follows_the_data
from mmcdet.evaluation.report.page import write_report
from mmcdet.modeling.backbones.feature_cache import cache_features_on_disk
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import read_json, write_json
from mmcdet.utils.hub import is_pretrained
from mmcdet.workflows.run_folder import (
    START,
    claim_run_folder,
    has_checkpoints,
    record_config,
    run_folder,
    writing_run,
)

logger = logging.getLogger(__name__)

PICTURES_TRIED = 20


def run_experiment(cfg: CfgNode, resume: bool = False, overwrite: bool = False) -> dict[str, Any]:
    """Gives each stage's results.json, by stage."""
    has_run = distributed.is_main() and has_checkpoints(run_folder(cfg.OUTPUT_DIR))
    has_run = distributed.gather(has_run)[0]
    check_inputs([stage_config(cfg, name) for name in cfg.STAGES], resume and has_run)
    with claim_run_folder(cfg, resume, overwrite) as cfg:
        stages = plan_stages(cfg)
        for stage in stages:
            stage.cfg = _with_caps_of_data(stage.cfg)
        if overwrite and has_run:
            _check_can_train(stages)
        with writing_run(cfg, overwrite):
            return _train_and_score(cfg, stages)


def _with_caps_of_data(cfg: CfgNode) -> CfgNode:
    """So that the checkpoints predict as they are scored. A cap that the config has set stays."""
    if cfg.TEST.DETECTIONS_PER_IMAGE != COCO_DETECTIONS:
        return cfg
    specs = filter(follows_the_data, map(resolve_spec, cfg.DATASETS.TEST))
    crowding = max(map(crowded_cap, map(load_test_boxes, specs)), default=0)
    return with_overrides(cfg, as_overrides(room_for(cfg, crowding)))


def _check_can_train(stages: list[Stage]) -> None:
    """The device, the text encoder, the weights and the pictures."""
    for stage in stages:
        for dataset in (d for source in stage.data.sources for d in source.datasets):
            _check_has_pictures(dataset)
    Trainer(stages[0].cfg, stages[0].data)


def _check_has_pictures(dataset: Dataset) -> None:
    faults = []
    for index in dataset.records.evenly_spaced(PICTURES_TRIED):
        try:
            read_record_image(dataset, dataset.records[index])
        except UnreadableImage as error:
            faults.append(error)
        else:
            return
    if faults:
        raise UserError(
            f"The pictures of {dataset.name} are not in {dataset.images}. Check that folder's "
            f"path. The first: {faults[0]}"
        )


def _train_and_score(cfg: CfgNode, stages: list[Stage]) -> dict[str, Any]:
    if has_steps_left(stages):  # a finished run keeps the config that trained it
        record_config(cfg)
    folder, by_name = Path(cfg.OUTPUT_DIR), {stage.name: stage for stage in stages}
    evaluations: dict[str, Evaluation] = {}
    results: dict[str, Any] = {}

    def score(name: str, again: bool = False) -> None:
        own = by_name.get(name, stages[0]).cfg
        if not again and distributed.gather(_is_scored(own, folder / name))[0]:
            results[name] = read_json(folder / name / "results.json")
            return
        if name == START:
            evaluations[name] = _evaluate_start(own, folder / name)
        else:
            evaluations[name] = evaluate_with_config(own, by_name[name].checkpoint, folder / name)
        results[name] = evaluations[name].results

    chooses = cfg.TEST.KEEP_BEST and all(stage.cfg.DATASETS.TEST for stage in stages)
    if chooses and _starts_from_a_detector(stages[0].cfg):
        logger.info("Scoring %s before training.", stages[0].cfg.MODEL.WEIGHTS)
        score(START)
    for stage in run_stages(stages):
        score(stage.name, again=stage is stages[-1])
    kept = stages[-1].name
    if chooses:
        kept = distributed.gather(_best_of(results) if distributed.is_main() else kept)[0]
    if kept not in evaluations:  # for the report's pictures
        score(kept, again=True)
    if distributed.is_main():
        fitted = (r["threshold"]["score"] for r in results[kept].values() if r.get("threshold"))
        source = stages[0].cfg.MODEL.WEIGHTS if kept == START else by_name[kept].checkpoint
        write_final_model(stages[-1].final_model, source, next(fitted, None))
        write_json(folder / "results.json", results[kept], indent=1)
        ends = {stage.name: stage.offset + stage.num_steps for stage in stages}
        config = (folder / "config.yaml").read_text(encoding="utf-8")
        report, title = folder / "report.html", folder.resolve().name
        galleries, marked = evaluations[kept].galleries, kept if chooses else None
        write_report(report, title, results, galleries, read_metrics(folder), ends, config, marked)
        logger.info("Report: %s", report)
    return results


def _starts_from_a_detector(cfg: CfgNode) -> bool:
    with distributed.one_rank_first():
        is_scored = (Path(cfg.OUTPUT_DIR) / START / "results.json").exists()
        return is_scored or (
            bool(cfg.MODEL.WEIGHTS) and not read_imagenet_weights(cfg.MODEL.WEIGHTS)
        )


def _best_of(results: dict[str, Any]) -> str:
    """By the first test set's AP. Of equals the later, which may know unscored classes."""
    scores = {name: next(iter(result.values()))["bbox"] for name, result in results.items()}
    best = max(reversed(scores), key=lambda name: scores[name]["AP"] or 0)
    logger.info("\n%-16s %6s %6s", "On validation", "AP", "AP50")
    for name, own in scores.items():
        row = own["AP"] or 0, own["AP50"] or 0, "  kept" * (name == best)
        logger.info("%-16s %6.1f %6.1f%s", name, *row)
    if best == START:
        logger.warning("Training did not help, so model_final.pth is the model that it began with.")
    return best


def _is_scored(cfg: CfgNode, folder: Path) -> bool:
    """Against the labels that its test sets have now."""
    if not (distributed.is_main() and (path := folder / "results.json").exists()):
        return False
    specs = map(resolve_spec, cfg.DATASETS.TEST)
    with_masks = {False, cfg.MODEL.MASK_ON}
    current = {load_test_boxes(spec, masks).digest for spec in specs for masks in with_masks}
    scored = {r.get("protocol", {}).get("labels_digest") for r in read_json(path).values()}
    return scored <= {*current, None}


def _evaluate_start(cfg: CfgNode, folder: Path) -> Evaluation:
    """With its own settings, but for those of this machine."""
    settings, keys = flatten(cfg), ["MODEL.DEVICE", "DATALOADER.NUM_WORKERS"]
    if is_pretrained(cfg.MODEL.WEIGHTS):  # training then finds the test pictures' features cached
        keys += ["MODEL.BACKBONE.CACHE_GB", "TEST.DTYPE"]
    with distributed.one_rank_first():  # for downloads
        overrides = as_overrides({key: settings[key] for key in keys})
        model = TrainedModel(cfg.MODEL.WEIGHTS, overrides, trusted=settings)
    cache_features_on_disk(model.detector)
    return evaluate_model(model, list(map(resolve_spec, cfg.DATASETS.TEST)), folder)


def evaluate_with_config(cfg: CfgNode, weights: Path, folder: Path) -> Evaluation:
    """On the config's test sets, with its settings in place of the checkpoint's."""
    model = TrainedModel(weights, testing_overrides(cfg))
    cache_features_on_disk(model.detector)
    return evaluate_model(model, _test_specs(cfg), folder)


def evaluate_only(cfg: CfgNode, weights: Path) -> None:
    """Into OUTPUT_DIR/eval, in place of the last such evaluation."""
    last_stage = stage_config(cfg, cfg.STAGES[-1])
    folder = EvaluationFolder(Path(cfg.OUTPUT_DIR) / "eval", weights, _test_specs(last_stage))
    folder.fill(weights.name, lambda scratch: evaluate_with_config(last_stage, weights, scratch))


def _test_specs(cfg: CfgNode) -> list[DataSpec]:
    return list(map(resolve_spec, cfg.DATASETS.TEST + cfg.DATASETS.TEST_CAPTIONS))
