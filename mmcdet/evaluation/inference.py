"""Running a model over a data set. Ranks divide the images, and each image counts once."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from tqdm import tqdm

from mmcdet.data.images import UnreadableImage
from mmcdet.data.records import Dataset
from mmcdet.data.samples import Sample, SampleMaker
from mmcdet.data.sources import testing_sample_maker
from mmcdet.data.steps import share_of, usable_workers
from mmcdet.engine import distributed
from mmcdet.engine.trained import TrainedModel
from mmcdet.evaluation.detections import Detections
from mmcdet.evaluation.protocols import Protocol


class _Batches(torch.utils.data.Dataset):
    def __init__(self, dataset: Dataset, make_sample: SampleMaker) -> None:
        self.dataset = dataset
        self.make_sample = make_sample

    def __getitem__(self, indices: Sequence[int]) -> list[Sample | UnreadableImage]:
        try:
            return [self.make_sample(self.dataset, self.dataset.records[i]) for i in indices]
        except UnreadableImage as error:
            return [error]  # raised in a loader worker, it would come back as a traceback


def own_batches(
    dataset: Dataset, make_sample: SampleMaker, batches: Sequence[Sequence[int]], num_workers: int
) -> Iterator[tuple[Sequence[int], list[Sample]]]:
    """This rank's part of `batches`, which hold indices of records."""
    own = [batches[i] for i in share_of(len(batches), distributed.rank(), distributed.world_size())]
    loader = torch.utils.data.DataLoader(
        _Batches(dataset, make_sample),
        None,
        sampler=own,
        num_workers=usable_workers(num_workers),
        collate_fn=list,
    )
    hidden = None if distributed.is_main() else True  # None: shown on a terminal only
    bar = tqdm(loader, dataset.name, leave=False, disable=hidden, unit="batch")
    for indices, samples in zip(own, bar, strict=True):
        if isinstance(samples[0], UnreadableImage):
            raise samples[0]
        yield indices, samples


def detect_all(model: TrainedModel, dataset: Dataset, protocol: Protocol) -> Detections:
    """All ranks' detections on rank 0, and none elsewhere."""
    cfg, vectors = model.cfg, model.embed(dataset.class_names)
    batches = list(itertools.batched(range(len(dataset.records)), cfg.TEST.IMS_PER_BATCH))
    maker = testing_sample_maker(cfg)

    def found() -> Iterator[Detections]:
        for indices, samples in own_batches(dataset, maker, batches, cfg.DATALOADER.NUM_WORKERS):
            instances = model.detector.detect(
                samples, vectors, protocol.per_pass, protocol.classes_per_pass, dataset.has_masks
            )
            yield from map(Detections.from_instances, indices, instances)

    return protocol.collect(distributed.gather_on_main(protocol.collect(found())))
