"""`mmcdet.Detector`: a checkpoint that finds whatever it is asked for."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Instances
from PIL import Image

from mmcdet.checkpoints.trained import TrainedModel
from mmcdet.data.files.images import UnreadableImage
from mmcdet.data.samples import Sample
from mmcdet.data.sources import testing_sample_maker
from mmcdet.inference.drawing import draw_detections
from mmcdet.inference.examples import ExamplePictures, Examples
from mmcdet.inference.inputs import Input, Origin, expand, is_one_picture, pictures_of
from mmcdet.modeling.detector import Finder, OpenVocabularyDetector, finders_of, sharing_trunks
from mmcdet.text.names import normalize_name
from mmcdet.utils.ahead import read_ahead
from mmcdet.utils.devices import send
from mmcdet.utils.errors import UserError
from mmcdet.utils.hub import DEFAULT_WEIGHTS

MAX_CLASSES = 100_000

Classes = Sequence[str] | str | Examples


class NearMiss(NamedTuple):
    """The best box of a picture in which nothing was found."""

    label: str
    score: float
    threshold: float


@dataclass(eq=False)
class Prediction:
    """One picture's N detections, best first."""

    boxes: np.ndarray  # (N, 4) xyxy, in the upright picture's pixels
    scores: np.ndarray  # (N,)
    labels: list[str]  # as they were asked for
    class_ids: np.ndarray  # (N,) indices into the classes that were asked for
    size: tuple[int, int]  # height, width
    origin: Origin = field(repr=False)
    masks: np.ndarray | None = field(default=None, repr=False)  # (N, height, width) bool
    embeddings: np.ndarray | None = field(default=None, repr=False)  # (N, width) unit vectors
    near_miss: NearMiss | None = None

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def path(self) -> Path | None:
        return self.origin.path

    @property
    def frame(self) -> int | None:
        return self.origin.frame

    def draw(self, picture: Image.Image | None = None) -> Image.Image:
        """The picture is read again, unless it is given."""
        captions = [f"{name} {s:.2f}" for name, s in zip(self.labels, self.scores, strict=True)]
        picture = picture or self.origin.read()
        return draw_detections(picture, self.boxes, captions, self.class_ids, self.masks)


@dataclass(frozen=True)
class Question:
    """The part of a vocabulary that one of a checkpoint's models answers for."""

    model: TrainedModel
    class_ids: torch.Tensor  # (K,) places in the whole vocabulary
    vectors: torch.Tensor  # (K, D)
    threshold: float


class Detector:
    def __init__(self, trained: TrainedModel, with_masks: bool = True) -> None:
        self._trained = trained
        self._with_masks = with_masks
        self._fitted: dict[TrainedModel, tuple[Any, torch.Tensor]] = {}  # to the last examples

    @classmethod
    def load(
        cls, path: str | Path = DEFAULT_WEIGHTS, device: str = "auto", overrides: Sequence[Any] = ()
    ) -> "Detector":
        """A checkpoint, or an OWL's name or folder. `overrides` are KEY, VALUE, KEY, ..."""
        return cls(TrainedModel(path, ["MODEL.DEVICE", str(device), *overrides]))

    @property
    def model(self) -> OpenVocabularyDetector:
        """The Detectron2 model, with the classes that it had boxes of as its vocabulary."""
        return self._trained.detector

    @property
    def classes(self) -> list[str]:
        """What is looked for when no classes are given."""
        return self._trained.default_names

    @property
    def threshold(self) -> float:
        return self._trained.threshold

    def __call__(
        self,
        images: Input | Iterable[Input],
        classes: Classes | None = None,
        threshold: float | None = None,
        embeddings: bool = False,
    ) -> Any:
        """A `Prediction` for one picture; a list of them for several, a folder or a video."""
        found = [found for _, found in self.stream(images, classes, threshold, embeddings)]
        return found[0] if is_one_picture(images) else found

    def stream(
        self,
        images: Input | Iterable[Input],
        classes: Classes | None = None,
        threshold: float | None = None,
        embeddings: bool = False,
        on_error: Callable[[UserError], None] | None = None,
    ) -> Iterator[tuple[Image.Image, Prediction]]:
        """Each picture with its detections. An unreadable file goes to `on_error`, if given."""
        names, questions = self.questions(classes, threshold)
        groups = sharing_trunks(questions, lambda question: question.model.detector)

        def prepared() -> Iterator[tuple[Origin, Image.Image, list[Sample]]]:
            makers = [testing_sample_maker(group[0].model.cfg) for group in groups]
            for given in expand(images):
                try:
                    for origin, picture in pictures_of(given):
                        yield origin, picture, [maker.of_picture(picture) for maker in makers]
                except UnreadableImage as error:
                    if on_error is None:
                        raise
                    on_error(error)

        for batch in read_ahead(
            itertools.batched(prepared(), self._trained.cfg.TEST.IMS_PER_BATCH)
        ):
            origins, pictures, samples = zip(*batch, strict=True)
            by_group = zip(groups, zip(*samples, strict=True), strict=True)
            answers = [own for pair in by_group for own in _answers(*pair, self._with_masks)]
            for origin, picture, *parts in zip(origins, pictures, *answers, strict=True):
                found, best = zip(*parts, strict=True)
                prediction = self._prediction(found, names, origin, embeddings)
                if not len(prediction):
                    prediction.near_miss = _near_miss(questions, best, names)
                yield picture, prediction

    def questions(
        self, classes: Classes | None, threshold: float | None
    ) -> tuple[list[str], list[Question]]:
        """The names, and each model's part of them. A name is encoded only the first time."""
        if isinstance(classes, str):
            classes = [name.strip() for name in classes.split(",") if name.strip()]
        names = list(self.classes if classes is None else classes)
        if classes is None and not names:
            raise UserError('Say what to find, as in --classes "person,red umbrella".')
        if not 0 < len(names) <= MAX_CLASSES:
            raise UserError(f"Give from 1 to {MAX_CLASSES:,} class names, not {len(names):,}.")
        for name in names:
            if not isinstance(name, str) or not normalize_name(name):
                raise UserError(f"{name!r} is not a class name.")
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"The threshold must be from 0 to 1, not {threshold}.")
        shown = classes if isinstance(classes, Mapping) else {}
        examples, questions = ExamplePictures.of(shown), []
        for model, own in self._trained.routes(names):
            first_of: dict[str, int] = {}  # two spellings of one class find an object once
            for row in own:
                if not shown.get(names[row]):
                    first_of.setdefault(model.spelling(names[row]).lower(), row)
            if rows := list(first_of.values()):
                vectors = model.embed([names[row] for row in rows])
                least = model.threshold if threshold is None else threshold
                questions.append(Question(model, send(rows, model.device), vectors, least))
            if rows := [row for row in own if shown.get(names[row])]:
                vectors = self._fit(model, [names[row] for row in rows], examples)
                least = model.detector.unfitted_threshold if threshold is None else threshold
                questions.append(Question(model, send(rows, model.device), vectors, least))
        return names, questions

    def _fit(
        self, model: TrainedModel, names: list[str], examples: ExamplePictures
    ) -> torch.Tensor:
        key = names, examples.records
        if model not in self._fitted or self._fitted[model][0] != key:
            self._fitted[model] = key, examples.vectors(model, names)
        return self._fitted[model][1]

    def _prediction(
        self, parts: Sequence[Instances], names: Sequence[str], origin: Origin, embeddings: bool
    ) -> Prediction:
        order = torch.cat([part.scores for part in parts]).argsort(descending=True, stable=True)

        def column(name: str) -> np.ndarray:
            values = [getattr(part.get(name), "tensor", part.get(name)) for part in parts]
            if len(values) == 1:  # in order already, and masks are costly to copy
                return values[0].cpu().numpy()
            return torch.cat(values)[order[: self.model.detections_per_image]].cpu().numpy()

        class_ids = column("pred_classes")
        return Prediction(
            column("pred_boxes"),
            column("scores"),
            [names[label] for label in class_ids],
            class_ids,
            parts[0].image_size,
            origin,
            column("pred_masks") if all(part.has("pred_masks") for part in parts) else None,
            column("pred_embeddings") if embeddings else None,
        )


@torch.no_grad()
def _answers(
    group: Sequence[Question], samples: Sequence[Sample], with_masks: bool
) -> list[list[tuple[Instances, Instances]]]:
    """By question and picture: what reaches the threshold, and the best box in any case."""

    def answer(question: Question, finder: Finder, sample: Sample) -> tuple[Instances, Instances]:
        count = question.model.detector.detections_per_image
        found = finder.find(question.vectors, count, with_masks)
        found.pred_classes = question.class_ids[found.pred_classes]
        shown = found[found.scores >= question.threshold]
        return detector_postprocess(shown, *sample.original_size), found[:1]

    finders = finders_of([question.model.detector for question in group], samples)
    return [
        [answer(question, *pair) for pair in zip(own, samples, strict=True)]
        for question, own in zip(group, finders, strict=True)
    ]


def _near_miss(
    questions: Sequence[Question], best: Sequence[Instances], names: Sequence[str]
) -> NearMiss | None:
    misses = [
        NearMiss(names[int(found.pred_classes[0])], float(found.scores[0]), question.threshold)
        for question, found in zip(questions, best, strict=True)
        if len(found)
    ]
    return max(misses, key=lambda miss: miss.score, default=None)
