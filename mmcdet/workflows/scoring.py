"""Scoring a run's models as it goes, and choosing among them."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from mmcdet.checkpoints.checkpoint import Checkpoint, write_checkpoint
from mmcdet.checkpoints.imagenet import read_imagenet_weights
from mmcdet.checkpoints.trained import TrainedModel, testing_overrides
from mmcdet.config import as_overrides, flatten
from mmcdet.data.builtin.catalog import DataSpec, resolve_spec
from mmcdet.data.datasets import load_test_boxes
from mmcdet.engine.stages import Stage
from mmcdet.evaluation.evaluate import HEADLINE, Evaluation, evaluate_model
from mmcdet.modeling.backbones.feature_cache import cache_features_on_disk
from mmcdet.utils import distributed
from mmcdet.utils.files import read_json
from mmcdet.utils.hub import is_pretrained
from mmcdet.workflows.run_folder import BEST, START

logger = logging.getLogger(__name__)


def specs_to_test(cfg: CfgNode) -> list[DataSpec]:
    return list(map(resolve_spec, cfg.DATASETS.TEST + cfg.DATASETS.TEST_CAPTIONS))


def evaluate_with_config(
    cfg: CfgNode, weights: Path, folder: Path, evaluators: Sequence[Any] = ()
) -> Evaluation:
    """On the config's test sets, with its settings in place of the checkpoint's."""
    model = TrainedModel(weights, testing_overrides(cfg))
    cache_features_on_disk(model.detector)
    return evaluate_model(model, specs_to_test(cfg), folder, evaluators)


def fitted_threshold(results: dict[str, Any]) -> float | None:
    return next((r["threshold"]["score"] for r in results.values() if r.get("threshold")), None)


class RunScores:
    """By stage, and under `START` for the model that the run began with."""

    def __init__(self, stages: Sequence[Stage], evaluators: Sequence[Any]) -> None:
        self.stages = {stage.name: stage for stage in stages}
        self.first = stages[0].cfg
        self.folder = Path(self.first.OUTPUT_DIR)
        self.evaluators = evaluators
        self.results: dict[str, Any] = {}  # as in each one's results.json
        self.evaluations: dict[str, Evaluation] = {}  # those that this process has made

    def add_start(self) -> None:
        """If the run starts from a detector. Old scores count only once training has begun from it,
        and its weights may be gone by then."""
        has_begun = any(stage.checkpoint.exists() for stage in self.stages.values())
        if distributed.gather(has_begun and (self.folder / START / "results.json").exists())[0]:
            self.recall(START)
            return
        with distributed.one_rank_first():
            weights = self.first.MODEL.WEIGHTS
            is_detector = bool(weights) and read_imagenet_weights(weights) is None
        if is_detector:
            self.evaluation(START)

    def weights_of(self, name: str) -> str | Path:
        return self.first.MODEL.WEIGHTS if name == START else self.stages[name].checkpoint

    def recall(self, name: str) -> None:
        """From its folder, if it has been scored against the labels as they are now."""
        cfg, path = self._config_of(name), self.folder / name / "results.json"
        if name in self.evaluations or not distributed.gather(_is_current(cfg, path))[0]:
            self.evaluation(name)
        else:
            self.results[name] = read_json(path)

    def evaluation(self, name: str) -> Evaluation:
        if name not in self.evaluations:
            cfg, folder = self._config_of(name), self.folder / name
            self.evaluations[name] = (
                self._evaluate_start(folder)
                if name == START
                else evaluate_with_config(
                    cfg, self.stages[name].checkpoint, folder, self.evaluators
                )
            )
            self.results[name] = self.evaluations[name].results
        return self.evaluations[name]

    def _config_of(self, name: str) -> CfgNode:
        return self.first if name == START else self.stages[name].cfg

    def _evaluate_start(self, folder: Path) -> Evaluation:
        """With its own settings, but for those of this machine."""
        cfg, settings = self.first, flatten(self.first)
        logger.info("Scoring %s before training.", cfg.MODEL.WEIGHTS)
        keys = ["MODEL.DEVICE", "DATALOADER.NUM_WORKERS", "TEST.EVALUATORS"]
        if is_pretrained(cfg.MODEL.WEIGHTS):  # later stages find the test pictures' features cached
            keys += ["MODEL.BACKBONE.CACHE_GB", "TEST.DTYPE"]
        with distributed.one_rank_first():  # for downloads
            overrides = as_overrides({key: settings[key] for key in keys})
            model = TrainedModel(cfg.MODEL.WEIGHTS, overrides, trusted=settings)
        cache_features_on_disk(model.detector)
        specs = list(map(resolve_spec, cfg.DATASETS.TEST))
        return evaluate_model(model, specs, folder, self.evaluators)

    def validate(self, stage: Stage, step: int) -> dict[str, float]:
        """For TEST.EVAL_PERIOD: the stage's checkpoint as it is now. Rank 0 gets the scalars."""
        if step == stage.num_steps:
            results = self.evaluation(stage.name).results
        else:
            with tempfile.TemporaryDirectory() as scratch:
                results = evaluate_with_config(
                    stage.cfg, stage.checkpoint, Path(scratch), self.evaluators
                ).results
        if not distributed.is_main():
            return {}
        self._keep_if_best(stage, stage.offset + step - 1, results)
        return {
            f"{name}/{prefix}{key}": result[kind][key]
            for name, result in results.items()
            for kind, prefix in (("bbox", ""), ("segm", "mask-"))
            for key in HEADLINE
            if result.get(kind, {}).get(key) is not None
        }

    def _keep_if_best(self, stage: Stage, iteration: int, results: dict[str, Any]) -> None:
        first, path = next(iter(results.values())), self.folder / BEST
        own = {"AP": first["bbox"]["AP"] or 0, "labels": first["protocol"]["labels_digest"]}
        best = Checkpoint.read(path).content["validation"] if path.exists() else None
        if not best or best["labels"] != own["labels"] or best["AP"] <= own["AP"]:
            more: dict[str, Any] = {"validation": own | {"iteration": iteration}}
            more |= {"threshold": fitted_threshold(results)}
            write_checkpoint(path, Checkpoint.read(stage.checkpoint).student | more)

    def best(self) -> str:
        """By the first test set's AP. Of equals the later, which may know unscored classes."""
        if not distributed.is_main():
            return distributed.gather("")[0]
        scores = {name: next(iter(own.values()))["bbox"] for name, own in self.results.items()}
        best = max(reversed(scores), key=lambda name: scores[name]["AP"] or 0)
        logger.info("\n%-16s %6s %6s", "On validation", "AP", "AP50")
        for name, own in scores.items():
            row = own["AP"] or 0, own["AP50"] or 0, "  kept" * (name == best)
            logger.info("%-16s %6.1f %6.1f%s", name, *row)
        if best == START:
            logger.warning("Training did not help, so model_final.pth is the model it began with.")
        return distributed.gather(best)[0]


def _is_current(cfg: CfgNode, results: Path) -> bool:
    if not (distributed.is_main() and results.exists()):
        return False
    specs = map(resolve_spec, cfg.DATASETS.TEST)
    with_masks = {False, cfg.MODEL.MASK_ON}
    current = {load_test_boxes(spec, masks).digest for spec in specs for masks in with_masks}
    scored = {r.get("protocol", {}).get("labels_digest") for r in read_json(results).values()}
    return scored <= {*current, None}
