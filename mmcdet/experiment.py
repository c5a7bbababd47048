"""A whole run: every stage, its scores, the final model and the report."""

import logging
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from mmcdet.config import as_overrides, room_for, stage_config, with_overrides
from mmcdet.data.catalog import DataSpec, resolve_spec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.data.images import UnreadableImage
from mmcdet.data.records import Dataset
from mmcdet.data.samples import read_record_image
from mmcdet.data.sources import check_inputs
from mmcdet.engine import distributed
from mmcdet.engine.progress import read_metrics
from mmcdet.engine.run_folder import (
    claim_run_folder,
    has_checkpoints,
    record_config,
    run_folder,
    writing_run,
)
from mmcdet.engine.stages import Stage, has_steps_left, plan_stages, run_stages, write_final_model
from mmcdet.engine.trained import TrainedModel, testing_overrides
from mmcdet.engine.trainer import Trainer
from mmcdet.errors import UserError
from mmcdet.evaluation.evaluate import Evaluation, evaluate_model
from mmcdet.evaluation.folder import EvaluationFolder
from mmcdet.evaluation.protocols import COCO_DETECTIONS, crowded_cap, follows_the_data
from mmcdet.evaluation.report import write_report
from mmcdet.files import read_json, write_json
from mmcdet.modeling.feature_cache import cache_features_on_disk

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
    results = {}
    for stage in run_stages(stages):
        if stage is not stages[-1] and distributed.gather(_is_scored(stage))[0]:
            results[stage.name] = read_json(stage.folder / "results.json")
            continue
        evaluation = evaluate_with_config(stage.cfg, stage.checkpoint, stage.folder)
        results[stage.name] = evaluation.results
    if distributed.is_main():
        folder = Path(cfg.OUTPUT_DIR)
        fitted = (
            r["threshold"]["score"] for r in evaluation.results.values() if r.get("threshold")
        )
        write_final_model(stages[-1], next(fitted, None))
        write_json(folder / "results.json", evaluation.results, indent=1)
        ends = {stage.name: stage.offset + stage.num_steps for stage in stages}
        config = (folder / "config.yaml").read_text(encoding="utf-8")
        report, metrics = folder / "report.html", read_metrics(folder)
        title = folder.resolve().name
        write_report(report, title, results, evaluation.galleries, metrics, ends, config)
        logger.info("Report: %s", report)
    return results


def _is_scored(stage: Stage) -> bool:
    """Against the labels that its test sets have now."""
    if not (distributed.is_main() and (path := stage.folder / "results.json").exists()):
        return False
    specs = map(resolve_spec, stage.cfg.DATASETS.TEST)
    with_masks = {False, stage.cfg.MODEL.MASK_ON}
    current = {load_test_boxes(spec, masks).digest for spec in specs for masks in with_masks}
    scored = {r.get("protocol", {}).get("labels_digest") for r in read_json(path).values()}
    return scored <= {*current, None}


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
