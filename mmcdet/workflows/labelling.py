"""Having a model label a stage's pictures, before the stage trains on them."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm import tqdm

from mmcdet.checkpoints.checkpoint import Checkpoint
from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.config import as_overrides, flatten
from mmcdet.data.files.images import UnreadableImage
from mmcdet.data.files.listing import some_of, stamp
from mmcdet.data.formats.writers import write_coco_records
from mmcdet.data.records import Annotation, Dataset, Labeller, Record, RecordFile
from mmcdet.data.samples import read_record_image
from mmcdet.data.unlabelled import label_files
from mmcdet.engine.stages import Stage
from mmcdet.inference.detector import Detector
from mmcdet.inference.labels import NAMED_SHARE, choose_labels
from mmcdet.modeling.backbones.feature_cache import cache_features_on_disk
from mmcdet.modeling.detector import OpenVocabularyDetector
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError
from mmcdet.utils.files import file_digest
from mmcdet.workflows.run_folder import writing_labels

logger = logging.getLogger(__name__)

LABELS_VERSION = 2  # raise it when the rules change: labels are cached
PICTURES_PER_PART = 64  # a run that is stopped loses at most one part's work
BEYOND_ANY_SIDE = 1e5
LEAST_DETECTIONS = 300  # a picture, since captions may give thousands of names


def label_stage(stage: Stage) -> None:
    """Writes its `label_files`. Ranks divide the pictures."""
    with distributed.one_rank_first():  # for downloads
        model = _labeller(stage)
    saw, own = model.saw, model.checkpoint
    labeller = Labeller(
        weights=str(stage.labeller),
        trained_on=saw["datasets"],
        boxes_of=saw["boxes_of"],
        pretrained_detector=saw.get("pretrained_detector"),
    )
    identity = [LABELS_VERSION, file_digest(own.file or own.path), model.device.type]
    boxed = set(stage.data.box_counts)
    paths = label_files(stage.cfg)
    for blank, path in zip(stage.data.model_labelled[-len(paths) :], paths, strict=True):
        names = blank.class_names
        thresholds = {
            names[row]: stage.cfg.LABELLING.THRESHOLD or route.threshold
            for route, rows in model.routes(names)
            for row in rows
        }
        logger.info(
            "%s labels the %d pictures of %s with: %s",
            *(stage.labeller, len(blank.records), blank.name, some_of(names)),
        )
        job = _Job(Detector(model, with_masks=False), blank, thresholds, boxed, identity)
        parts = list(itertools.batched(range(len(blank.records)), PICTURES_PER_PART))
        share = parts[distributed.rank() :: distributed.world_size()]
        is_quiet = None if distributed.is_main() else True
        with tqdm(total=sum(map(len, share)), unit="picture", leave=False, disable=is_quiet) as bar:
            records = []
            for part in share:
                records += job.labelled(part)
                bar.update(len(part))
        records = list(itertools.chain(*distributed.gather_on_main(records)))
        if not distributed.gather(any(_sure_boxes(records)))[0]:
            raise UserError(
                f"{stage.labeller} found none of the classes in {blank.name}. Name them otherwise, "
                "or lower LABELLING.THRESHOLD."
            )
        if distributed.is_main():
            with writing_labels(path):
                _write(path, blank, records, [labeller, *saw.get("labellers", [])])
    distributed.wait_for_all()


def _labeller(stage: Stage) -> TrainedModel:
    checkpoint = Checkpoint.read(stage.labeller)
    cap = max(checkpoint.config.TEST.DETECTIONS_PER_IMAGE, LEAST_DETECTIONS)
    settings = {"MODEL.DEVICE": stage.cfg.MODEL.DEVICE, "TEST.DETECTIONS_PER_IMAGE": cap}
    own_threshold = checkpoint.content.get("threshold") or OpenVocabularyDetector.unfitted_threshold
    least = NAMED_SHARE * (stage.cfg.LABELLING.THRESHOLD or own_threshold)
    for key, value in flatten(checkpoint.config).items():
        if key.endswith("SCORE_THRESH_TEST"):
            settings[key] = min(value, least)
    if not stage.cfg.LABELLING.WEIGHTS:  # this run's own, whose settings the user has chosen
        model = TrainedModel(checkpoint, as_overrides(settings), flatten(stage.cfg))
        cache_features_on_disk(model.detector)
        return model
    return TrainedModel(checkpoint, as_overrides(settings))


@dataclasses.dataclass
class _Job:
    detector: Detector
    blank: Dataset
    thresholds: Mapping[str, float]  # by class
    boxed: set[str]  # the classes with true boxes, which need no caption to name them
    identity: Sequence[Any]  # of the labeller

    def labelled(self, indices: Sequence[int]) -> list[Record]:
        records = [self.blank.records[index] for index in indices]
        files = stamp(self.blank.images, (record["file"] for record in records))
        key = ["labels", self.identity, self.thresholds, sorted(self.boxed), records, files]
        return list(RecordFile.cached(key, lambda: (self._label(records), {})))

    def _label(self, records: list[Record]) -> list[Record]:
        readable: list[Record] = []
        names = self.blank.class_names

        def pictures() -> Iterator[Image.Image]:
            for record in records:
                try:
                    picture = read_record_image(self.blank, record)
                except UnreadableImage:  # training names and counts it
                    everywhere = [0.0, 0.0, BEYOND_ANY_SIDE, BEYOND_ANY_SIDE]  # should it be mended
                    doubt = Annotation(name=names[0], bbox=everywhere, area=0, crowd=True)
                    record["objects"] = [doubt]
                    continue
                readable.append(record)
                yield picture

        for number, (_, found) in enumerate(self.detector.stream(pictures(), names, threshold=0)):
            record = readable[number]
            allowed, named = names, record.get("named", [])
            if "named" in record:
                allowed = record["asked"] = sorted(self.boxed.union(named))
            record["objects"] = choose_labels(found, self.thresholds, allowed, named)
            record["size"] = list(found.size)
        return records


def _sure_boxes(records: Sequence[Record]) -> Iterator[str]:
    return (box["name"] for record in records for box in record["objects"] if not box["crowd"])


def _write(path: Path, blank: Dataset, records: list[Record], labellers: list[Labeller]) -> None:
    records.sort(key=lambda record: record["id"])
    write_coco_records(path, records, blank.categories, labellers)
    names = list(_sure_boxes(records))
    logger.info("%d model-labelled boxes are in %s", len(names), path)
    if unfound := sorted(set(blank.class_names) - set(names)):
        logger.warning("It found nothing of these, so they are not taught: %s", some_of(unfound))
