"""Scoring a model or a predictions file on some data sets, into a folder."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.data.builtin import ovcoco
from mmcdet.data.builtin.catalog import DataSpec, check_present
from mmcdet.data.datasets import load_captions, load_test_boxes
from mmcdet.data.records import Dataset
from mmcdet.data.sources import leaked_classes
from mmcdet.evaluation.detections import Detections, read_predictions, write_predictions
from mmcdet.evaluation.evaluators import run_evaluators
from mmcdet.evaluation.file_names import prediction_files
from mmcdet.evaluation.inference import detect_all
from mmcdet.evaluation.protocols import Protocol, choose_protocol
from mmcdet.evaluation.report.gallery import Gallery, caption_gallery, detection_galleries
from mmcdet.evaluation.scoring import score_detections
from mmcdet.evaluation.threshold import fit_threshold
from mmcdet.utils import distributed
from mmcdet.utils.devices import autocast_dtype
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import without_garbage_collection, write_json

logger = logging.getLogger(__name__)

HEADLINE = ("AP50-novel", "AP50-base", "AP50", "AP", "APr", "APc", "APf")
COCO_NAMES = ovcoco.BASE + ovcoco.NOVEL
PRETRAINED_CAVEAT = (
    "This model comes from a pretrained detector, which has had boxes of COCO's and LVIS's "
    "classes. Its scores are not OV-COCO or OV-LVIS results."
)


@dataclass
class Evaluation:
    """Only rank 0's is complete."""

    results: dict[str, Any] = field(default_factory=dict)  # as in results.json
    galleries: list[Gallery] = field(default_factory=list)


def evaluate_model(
    model: TrainedModel, specs: Sequence[DataSpec], folder: Path, evaluators: Sequence[Any] = ()
) -> Evaluation:
    """A data set with captions tests the teacher, if there is one. Any other tests detection."""
    check_present(specs)
    if len({spec.name for spec in specs}) < len(specs):
        raise UserError("Two test sets have one name. Give each its own `name`.")
    evaluation = Evaluation()
    box_specs = [spec for spec in specs if not spec.captions]
    files = prediction_files([spec.name for spec in box_specs])
    for spec in box_specs:
        with distributed.one_rank_first():
            names = load_test_boxes(spec).class_names
            has_masks = all(own.cfg.MODEL.MASK_ON for own, _ in model.routes(names))
            dataset = load_test_boxes(spec, has_masks)
        protocol = choose_protocol(model.cfg, spec, dataset)
        detections, diagnosis = detect_all(model, dataset, protocol)
        if distributed.is_main():
            write_predictions(folder / files[spec.name], detections, dataset)
            _add_scores(
                evaluation, dataset, detections, protocol, _origin(model, dataset, protocol)
            )
            result = evaluation.results[dataset.name]
            result["threshold"] = fit_threshold(
                dataset, detections, protocol.family, protocol.per_image_and_class
            )
            result["diagnosis"] = diagnosis.by_class(dataset.class_names, model.saw)
            own_threshold = model.checkpoint.content.get("threshold")
            evaluation.galleries += detection_galleries(
                dataset, detections, protocol, result, own_threshold
            )
        _add_evaluators(evaluation, model.cfg, evaluators, dataset, detections)
    for spec in specs:
        if spec.captions and model.method:
            if result := model.method.score_captions(model.cfg, spec):
                evaluation.results[spec.name] = result
                for kind in result.keys() - {"protocol"}:
                    _log(spec.name, result[kind])
            if distributed.is_main() and "captions" in model.cfg.SOLVER.SOURCES:
                evaluation.galleries.append(caption_gallery(model, load_captions(spec)))
    if distributed.is_main():
        write_json(folder / "results.json", evaluation.results, indent=1)
    distributed.wait_for_all()
    return evaluation


@without_garbage_collection()
def evaluate_predictions(
    cfg: CfgNode, path: Path, spec: DataSpec, folder: Path, evaluators: Sequence[Any] = ()
) -> Evaluation:
    (dataset, detections), evaluation = read_predictions(path, spec), Evaluation()
    protocol = choose_protocol(cfg, spec, dataset)
    detections = protocol.cap(detections)
    _add_scores(evaluation, dataset, detections, protocol, {"predictions": str(path)})
    result = evaluation.results[dataset.name]
    evaluation.galleries += detection_galleries(dataset, detections, protocol, result, None)
    _add_evaluators(evaluation, cfg, evaluators, dataset, detections)
    write_json(folder / "results.json", evaluation.results, indent=1)
    return evaluation


def _origin(model: TrainedModel, dataset: Dataset, protocol: Protocol) -> dict[str, Any]:
    cfg = model.cfg
    boxes_of = model.saw["boxes_of"]
    leaked = None if boxes_of is None else leaked_classes(boxes_of, dataset)
    if leaked:
        logger.warning("The model trained on boxes of these novel classes: %s", ", ".join(leaked))
    pretrained, side = model.saw.get("pretrained_detector"), cfg.INPUT.SQUARE.SIDE
    caveat = {"pretrained_detector": pretrained, "caveat": PRETRAINED_CAVEAT} if pretrained else {}
    if pretrained and dataset.novel:
        logger.warning(PRETRAINED_CAVEAT)
        if boxes_of is None:  # or else only its labeller was pretrained
            leaked = _known_to_pretrained(dataset) or None
    return {
        **caveat,
        **_labellers_part(model, dataset),
        "weights": str(model.checkpoint.path),
        "answered_by": model.answering(dataset.class_names),
        "precision": str(autocast_dtype(cfg.TEST.DTYPE, model.device)).removeprefix("torch."),
        "image_size": [side or cfg.INPUT.MIN_SIZE_TEST, side or cfg.INPUT.MAX_SIZE_TEST],
        "detections_per_pass": protocol.per_pass,
        "classes_per_pass": protocol.classes_per_pass or len(dataset.categories),
        "text_encoder": cfg.TEXT.MODEL,
        "prompts": cfg.TEXT.PROMPTS,
        "trained_on": model.saw["datasets"],
        "novel_classes_with_training_boxes": leaked,
        "test_names_in_concepts": model.saw["test_names_in_concepts"],
    }


def _known_to_pretrained(dataset: Dataset) -> list[str]:
    """The novel classes that a pretrained detector has surely had boxes of."""
    is_lvis = "frequency" in dataset.categories[0]
    return list(dataset.novel) if is_lvis else leaked_classes(COCO_NAMES, dataset)


def _labellers_part(model: TrainedModel, dataset: Dataset) -> dict[str, Any]:
    """A model's labels of a novel class are no leak, unless that model had true boxes of it."""
    if not (labellers := model.saw.get("labellers")):
        return {}
    boxed = [name for own in labellers for name in own["boxes_of"] or ()]
    if any(own["pretrained_detector"] for own in labellers):
        boxed += _known_to_pretrained(dataset)
    if leaked := leaked_classes(boxed, dataset):
        logger.warning("Its labeller had boxes of these novel classes: %s", ", ".join(leaked))
    is_known = leaked or all(own["boxes_of"] is not None for own in labellers)
    return {
        "labellers": labellers,
        "novel_classes_with_model_labels": leaked_classes(model.saw["model_labelled"], dataset),
        "novel_classes_with_labellers_boxes": leaked if is_known else None,
    }


def _add_scores(
    evaluation: Evaluation,
    dataset: Dataset,
    detections: Detections,
    protocol: Protocol,
    origin: dict[str, Any],
) -> None:
    facts = {
        "split": dataset.name,
        "labels_digest": dataset.digest,
        **protocol.describe(),
        "images": len(dataset.records),
        "classes": len(dataset.categories),
        "novel_classes": list(dataset.novel),
        **({"test_labels": "model-labelled"} if dataset.labellers else {}),
    }
    result = score_detections(
        dataset, detections, protocol.family, dataset.has_masks, protocol.per_image_and_class
    )
    result["protocol"] = facts | origin
    evaluation.results[dataset.name] = result
    for kind, suffix in (("bbox", ""), ("segm", " (masks)")):
        if kind in result:
            _log(dataset.name + suffix, {key: result[kind].get(key) for key in HEADLINE})


def _add_evaluators(
    evaluation: Evaluation, cfg: CfgNode, given: Sequence[Any], dataset: Dataset, found: Detections
) -> None:
    if (results := run_evaluators(cfg, given, dataset, found)) and distributed.is_main():
        evaluation.results[dataset.name]["evaluators"] = results


def _log(name: str, scores: dict[str, float | None]) -> None:
    shown = [f"{key} {value:.1f}" for key, value in scores.items() if value is not None]
    logger.info("%s:  %s", name, "  ".join(shown))
