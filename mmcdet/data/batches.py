"""Test pictures in batches, divided among the ranks."""

from collections.abc import Iterator, Sequence

import torch
from tqdm import tqdm

from mmcdet.data.files.images import UnreadableImage
from mmcdet.data.records import Dataset, Record
from mmcdet.data.samples import Sample, SampleMaker
from mmcdet.data.steps import loader, share_of
from mmcdet.utils import distributed


class _Batches(torch.utils.data.Dataset):
    def __init__(self, dataset: Dataset, make_sample: SampleMaker) -> None:
        self.dataset = dataset
        self.make_sample = make_sample

    def _sample(self, record: Record) -> Sample:
        single = [box for box in record.get("objects", []) if not box["crowd"]]
        return self.make_sample(self.dataset, record | {"objects": single})

    def __getitem__(self, indices: Sequence[int]) -> list[Sample | UnreadableImage]:
        try:
            return [self._sample(self.dataset.records[index]) for index in indices]
        except UnreadableImage as error:
            return [error]  # raised in a loader worker, it would come back as a traceback


def own_batches(
    dataset: Dataset, make_sample: SampleMaker, batches: Sequence[Sequence[int]], num_workers: int
) -> Iterator[tuple[Sequence[int], list[Sample]]]:
    """This rank's part of `batches`, which hold indices of records."""
    own = [batches[i] for i in share_of(len(batches), distributed.rank(), distributed.world_size())]
    loaded = loader(_Batches(dataset, make_sample), own, num_workers)
    hidden = None if distributed.is_main() else True  # None: shown on a terminal only
    bar = tqdm(loaded, dataset.name, leave=False, disable=hidden, unit="batch")
    for indices, samples in zip(own, bar, strict=True):
        if isinstance(samples[0], UnreadableImage):
            raise samples[0]
        yield indices, samples
