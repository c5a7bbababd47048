"""Running a model over a data set. Ranks divide the images, and each image counts once."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from detectron2.modeling import detector_postprocess

from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.data.batches import own_batches
from mmcdet.data.records import Dataset
from mmcdet.data.sources import testing_sample_maker
from mmcdet.evaluation.detections import Detections
from mmcdet.evaluation.diagnosis import Diagnosis
from mmcdet.evaluation.protocols import Protocol
from mmcdet.modeling.detector import finders_of, sharing_trunks
from mmcdet.utils import distributed
from mmcdet.utils.devices import send


@torch.no_grad()
def detect_all(
    model: TrainedModel, dataset: Dataset, protocol: Protocol
) -> tuple[Detections, Diagnosis]:
    """All ranks' findings on rank 0, and none elsewhere."""
    names, diagnosis = dataset.class_names, Diagnosis()

    def found(group: Sequence[tuple[TrainedModel, list[int]]]) -> Iterator[Detections]:
        cfg, detectors = group[0][0].cfg, [model.detector for model, _ in group]
        questions = []
        for model, labels in group:
            asked = [names[label] for label in labels]
            questions.append((asked, model.embed(asked), send(labels, model.device)))
        batches = list(itertools.batched(range(len(dataset.records)), cfg.TEST.IMS_PER_BATCH))
        maker, workers = testing_sample_maker(cfg), cfg.DATALOADER.NUM_WORKERS
        for indices, samples in own_batches(dataset, maker, batches, workers):
            answers = zip(questions, finders_of(detectors, samples), strict=True)
            for (asked, vectors, class_ids), finders in answers:
                for index, sample, finder in zip(indices, samples, finders, strict=True):
                    instances = finder.find_in_passes(
                        vectors, protocol.per_pass, dataset.has_masks, protocol.classes_per_pass
                    )
                    instances.pred_classes = class_ids[instances.pred_classes]
                    instances = detector_postprocess(instances, *sample.original_size)
                    diagnosis.add_image(finder, sample, asked, vectors, protocol.crowding)
                    yield Detections.from_instances(index, instances)

    routes = [(own.with_room_for(protocol.crowding), rows) for own, rows in model.routes(names)]
    if len(routes) > 1 and not protocol.classes_per_pass:  # together, as many as one model gives
        protocol = dataclasses.replace(protocol, per_image=protocol.per_pass)
    groups = sharing_trunks(routes, lambda route: route[0].detector)
    own = protocol.collect(itertools.chain.from_iterable(map(found, groups)))
    whole = sum(distributed.gather_on_main(diagnosis), Diagnosis())
    return protocol.collect(distributed.gather_on_main(own)), whole
