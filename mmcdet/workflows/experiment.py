"""A whole run: every stage, its scores, the final model and the report."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase

from mmcdet.config import as_overrides, room_for, stage_config, with_overrides
from mmcdet.data.builtin.catalog import resolve_spec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.data.files.images import UnreadableImage
from mmcdet.data.records import Dataset
from mmcdet.data.samples import read_record_image
from mmcdet.data.sources import check_inputs
from mmcdet.engine.progress import read_metrics
from mmcdet.engine.stages import Stage, has_steps_left, plan_stages, run_stages, write_final_model
from mmcdet.engine.trainer import Trainer
from mmcdet.evaluation.evaluators import EVALUATOR_REGISTRY
from mmcdet.evaluation.folder import EvaluationFolder
from mmcdet.evaluation.protocols import COCO_DETECTIONS, crowded_cap, follows_the_data
from mmcdet.evaluation.report.page import write_report
from mmcdet.modeling.registries import registered
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import write_json
from mmcdet.workflows.labelling import label_stage
from mmcdet.workflows.run_folder import (
    claim_run_folder,
    has_checkpoints,
    record_config,
    run_folder,
    writing_run,
)
from mmcdet.workflows.scoring import (
    RunScores,
    evaluate_with_config,
    fitted_threshold,
    specs_to_test,
)

logger = logging.getLogger(__name__)

PICTURES_TRIED = 20


def run_experiment(
    cfg: CfgNode,
    resume: bool = False,
    overwrite: bool = False,
    hooks: Sequence[HookBase] = (),
    evaluators: Sequence[Any] = (),
) -> dict[str, Any]:
    """Gives each stage's results.json, by stage."""
    has_run = distributed.is_main() and has_checkpoints(run_folder(cfg.OUTPUT_DIR))
    has_run = distributed.gather(has_run)[0]
    check_inputs([stage_config(cfg, name) for name in cfg.STAGES], resume and has_run)
    with claim_run_folder(cfg, resume, overwrite) as cfg:
        stages = plan_stages(cfg)
        for stage in stages:
            stage.cfg = _with_caps_of_data(stage.cfg)
            for name in stage.cfg.TEST.EVALUATORS:  # now, and not after the training
                registered(EVALUATOR_REGISTRY, "TEST.EVALUATORS", name)
        if overwrite and has_run:
            _check_can_train(stages)
        with writing_run(cfg, overwrite):
            return _train_and_score(cfg, stages, hooks, evaluators)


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
        for dataset in stage.data.datasets:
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


def _train_and_score(
    cfg: CfgNode, stages: list[Stage], hooks: Sequence[HookBase], evaluators: Sequence[Any]
) -> dict[str, Any]:
    if has_steps_left(stages):  # a finished run keeps the config that trained it
        record_config(cfg)
    scores = RunScores(stages, evaluators)
    chooses = cfg.TEST.KEEP_BEST and all(stage.cfg.DATASETS.TEST for stage in stages)
    if chooses:
        scores.add_start()
    for stage in run_stages(stages, hooks, scores.validate, label_stage):
        (scores.evaluation if stage is stages[-1] else scores.recall)(stage.name)
    kept = scores.best() if chooses else stages[-1].name
    galleries, results = scores.evaluation(kept).galleries, scores.results
    if distributed.is_main():
        folder, threshold = scores.folder, fitted_threshold(results[kept])
        write_final_model(stages[-1].final_model, scores.weights_of(kept), threshold)
        write_json(folder / "results.json", results[kept], indent=1)
        ends = {stage.name: stage.offset + stage.num_steps for stage in stages}
        config = (folder / "config.yaml").read_text(encoding="utf-8")
        report, title = folder / "report.html", folder.resolve().name
        marked = kept if chooses else None
        write_report(report, title, results, galleries, read_metrics(folder), ends, config, marked)
        logger.info("Report: %s", report)
    return results


def evaluate_only(cfg: CfgNode, weights: Path) -> None:
    """Into OUTPUT_DIR/eval, in place of the last such evaluation."""
    last_stage = stage_config(cfg, cfg.STAGES[-1])
    folder = EvaluationFolder(Path(cfg.OUTPUT_DIR) / "eval", weights, specs_to_test(last_stage))
    folder.fill(weights.name, lambda scratch: evaluate_with_config(last_stage, weights, scratch))
