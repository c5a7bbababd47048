"""One stage's model and solver, and taking a step with them."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from tqdm import tqdm

from mmcdet.checkpoints.checkpoint import Checkpoint, student_content, write_checkpoint
from mmcdet.checkpoints.imagenet import load_imagenet_weights, read_imagenet_weights
from mmcdet.checkpoints.stored_settings import OF_ITS_WEIGHTS
from mmcdet.config import as_overrides, flatten, with_overrides
from mmcdet.data.canvas import Canvas
from mmcdet.data.files.images import UnreadableImage
from mmcdet.data.sources import TrainingData, testing_sample_maker
from mmcdet.data.steps import MAX_REPLACEMENT_TRIES, Share, Steps
from mmcdet.data.subsets import balanced_subset
from mmcdet.engine.average import WeightAverage
from mmcdet.engine.feed import Step, feed
from mmcdet.engine.names import NameEmbedder
from mmcdet.engine.scalars import Scalars
from mmcdet.engine.solver import Solver
from mmcdet.engine.step import Backward, accumulate_gradients
from mmcdet.methods.base import Batch, Method, build_method
from mmcdet.modeling.backbones.feature_cache import cache_features_on_disk
from mmcdet.modeling.compiling import compile_parts
from mmcdet.modeling.detector import build_detector
from mmcdet.text.encoders import build_text_encoder
from mmcdet.text.name_vectors import NameVectors
from mmcdet.text.names import normalize_name
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError
from mmcdet.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

MOST_CONSIDERED = 20_000  # of a data set's pictures, when a method asks for a few


def plan_steps(cfg: CfgNode, data: TrainingData) -> tuple[Steps, int]:
    """A stage's steps, and how many it takes."""
    steps = Steps(
        data.sources,
        derive_seed(cfg.SEED, cfg.STAGES[0]),
        distributed.rank(),
        distributed.world_size(),
        alternate=cfg.SOLVER.MIXING == "alternate",
    )
    return steps, math.ceil(cfg.SOLVER.EPOCHS * steps.per_epoch) or cfg.SOLVER.MAX_ITER


def edited_datasets(checkpoint: Checkpoint, data: TrainingData) -> list[str]:
    """Those whose labels are no longer what a stage's checkpoint was trained on."""
    before = checkpoint.training.get("digests", {})
    return [name for name, digest in data.digests.items() if before.get(name, digest) != digest]


class Trainer:
    """`cfg` is one stage's. `start` is the checkpoint to begin from, in place of MODEL.WEIGHTS."""

    def __init__(self, cfg: CfgNode, data: TrainingData, start: Checkpoint | None = None) -> None:
        self.cfg = cfg
        self.data = data
        self.step = 0
        self.steps, self.num_steps = plan_steps(cfg, data)
        address = "" if start else cfg.MODEL.WEIGHTS
        with distributed.one_rank_first():  # for downloads
            imagenet = read_imagenet_weights(address) if address else None
            if address and imagenet is None:
                start = Checkpoint.read(address)
            if start:
                stored = flatten(start.config)
                self.cfg = with_overrides(cfg, as_overrides({k: stored[k] for k in OF_ITS_WEIGHTS}))
            self.method = self._build_method(start, imagenet)
        self.idle_extras: dict[str, Any] = {}  # kept for a later stage, such as a teacher
        self.new_extras: list[str] = []
        if start:
            self._restore_extras(start)
        self._start_from_main()
        self.hook_states: dict[str, Any] = {}
        self.saw = _what_is_seen(cfg, data, start.content["saw"] if start else {})
        # The model that still answers for the classes that this run does not teach.
        self.earlier = start.content.get("earlier") if start and not address else None
        if start and (cfg.MODEL.KEEP_START if address else _teaches_other_names(start, cfg, data)):
            self.earlier = start.student
        self.solver = Solver(cfg.SOLVER, self.method, self.num_steps)
        self.embedder = NameEmbedder(self.method.text_encoder, self.solver.precision)
        if cfg.SOLVER.COMPILE:
            compile_parts(self.method)
        self.unreadable: dict[str, set[str]] = {source.name: set() for source in data.sources}

    def _build_method(
        self, start: Checkpoint | None, imagenet: tuple[dict[str, torch.Tensor], bool] | None
    ) -> Method:
        cfg = with_overrides(self.cfg, ["MODEL.TIMM.PRETRAINED", False]) if start else self.cfg
        device = distributed.choose_device(cfg.MODEL.DEVICE)
        encoder = build_text_encoder(cfg, device)
        torch.manual_seed(derive_seed(cfg.SEED, cfg.STAGES[0], "weights"))
        detector = build_detector(cfg, encoder.width)
        if start:
            start.restore_text_encoder(encoder)
            weights = start.content["model"]
            if not cfg.MODEL.MASK_ON:  # so a model with masks can go on with boxes alone
                weights = {key: value for key, value in weights.items() if ".mask_head." not in key}
            start.restore(detector, weights)
        elif imagenet:
            load_imagenet_weights(detector, *imagenet)
        names = self.data.class_names or (start.content["vocabulary"]["names"] if start else [])
        # Detic spelt its names otherwise, and its classifier was trained on those vectors.
        vectors = NameVectors.of(encoder, start.stored_vectors(cfg) if start else {})
        detector.to(device).set_training_vocabulary(names, vectors)
        # An augmented picture is never seen again.
        repeats = not any(source.make_sample.augmentations for source in self.data.sources)
        cache_features_on_disk(detector, write=repeats)

        method = build_method(cfg, detector, encoder, self.data.concepts)
        if unsupported := set(cfg.SOLVER.SOURCES) - method.objectives.keys():
            raise UserError(
                f"SOLVER.SOURCES: {cfg.MODEL.METHOD} cannot train on {min(unsupported)}."
            )
        return method.to(device).train()

    def _restore_extras(self, start: Checkpoint) -> None:
        stored = start.training.get("extras", {})
        for name in self.method.extras.keys() & stored.keys():
            start.restore(self.method.extras[name], stored[name])
        self.idle_extras = {name: stored[name] for name in stored if name not in self.method.extras}
        self.new_extras = [name for name in self.method.extras if name not in stored]
        self.method.start_without(self.new_extras)

    def begin(self) -> None:
        """For a stage that has no checkpoint yet."""
        self.method.begin(self._box_pictures)
        self._start_from_main()

    def _start_from_main(self) -> None:
        weights = [weight for weight in self.method.parameters() if weight.requires_grad]
        distributed.copy_from_main(weights)
        if (decay := self.cfg.SOLVER.EMA_DECAY) >= 1:
            raise UserError(f"SOLVER.EMA_DECAY must be under 1, such as 0.999, not {decay}.")
        self.average = WeightAverage(weights, decay)

    def _box_pictures(self, count: int) -> Iterator[Canvas]:
        """As they would be tested. An unreadable one is left for a step to name."""
        maker = testing_sample_maker(self.cfg)
        (datasets,) = (source.datasets for source in self.data.sources if source.name == "boxes")
        for dataset in datasets:
            records = [dataset.records[i] for i in dataset.records.evenly_spaced(MOST_CONSIDERED)]
            chosen = balanced_subset(records, math.ceil(count / len(datasets)))
            for record in tqdm(chosen, dataset.name, leave=False, disable=None, unit="picture"):
                with contextlib.suppress(UnreadableImage):
                    yield Canvas.of([maker(dataset, record)])

    def resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.training
        self.step = state["step"]
        self.new_extras = state.get("new_extras", [])
        self.method.start_without(self.new_extras)
        self.solver.load_state_dict(state["solver"])
        self.average.set_weights(state.get("unaveraged", []))
        self.hook_states = state.get("hooks", {})
        self.unreadable |= {
            source: set(messages) for source, messages in state["unreadable"].items()
        }
        if state["data"] != self.data.sizes:
            logger.warning(
                "The data has changed, and so will its order. Images before: %s. Now: %s.",
                *(state["data"], self.data.sizes),
            )
        elif edited := edited_datasets(checkpoint, self.data):
            logger.warning(
                "The labels of %s have changed since step %d. The steps left use the new ones.",
                *(", ".join(edited), self.step),
            )

    def remaining_steps(self, stop_signal: Callable[[], int] = int) -> Generator[Step]:
        numbers, workers = range(self.step, self.num_steps), self.cfg.DATALOADER.NUM_WORKERS
        return feed(self.steps, numbers, workers, self.method.detector.device, stop_signal)

    def take_step(self, step: Step) -> Scalars:
        scalars = self.compute_gradients(step)
        scalars.on_host["lr"] = self.solver.rate(self.step)
        self.solver.update(self.step)
        self.step += 1
        self.average.update(self.step)
        return scalars

    def compute_gradients(self, step: Step) -> Scalars:
        """Leaves the step's gradients on the weights, and gives its losses and diagnostics."""
        scalars, totals = Scalars(f"Step {self.step + 1} of {self.cfg.STAGES[0]}"), []
        truly_boxed = self.data.box_counts if self.data.model_labelled else None
        solver, num_sources = self.solver, len(step.shares)
        for share, whole in zip(step.shares, step.batches, strict=True):
            self._count_unreadable(share, whole.unreadable, len(whole.texts))
            # Only the last source's passes leave gradients that can be sent to the other ranks.
            backward: Callable[..., None] = torch.autograd.backward
            for_images: Backward = backward
            if share is step.shares[-1]:
                backward = solver.gradients.last_backward
                for_images = functools.partial(backward, unfinished=solver.text_weights)
            batch = Batch(
                share.seed, whole.texts, self.embedder, self.data.image_counts, truly_boxed
            )
            objective = self.method.objectives[share.source]
            losses = accumulate_gradients(
                objective, share, batch, solver.precision, num_sources, for_images
            )
            self.embedder.backward(backward)
            for name, value in (losses.terms | losses.diagnostics).items():
                scalars.add(name, value, whole.files if name in losses.terms else ())
            totals.append(losses.total(num_sources).detach())
        total = torch.stack(totals).sum()
        files = [file for whole in step.batches for file in whole.files]
        scalars.add("total_loss", total, files)
        norm = solver.finish_gradients(total)
        scalars.add("gradient_norm", norm, () if solver.scaler.is_enabled() else files)
        return scalars

    def _count_unreadable(self, share: Share, messages: Sequence[str], num_read: int) -> None:
        known = self.unreadable[share.source]
        for message in messages:
            if message not in known:
                known.add(message)
                logger.warning("%s Another image takes its place (%d so far).", message, len(known))
        size = next(len(source) for source in self.data.sources if source.name == share.source)
        limit = self.cfg.DATALOADER.MAX_UNREADABLE_SHARE
        if num_read < share.batch_size:
            raise UserError(
                f"{MAX_REPLACEMENT_TRIES} images in a row are unreadable. {messages[-1]}"
            )
        if len(known) > math.ceil(limit * size):
            raise UserError(
                f"{len(known)} of the {size} images with {share.source} are unreadable, more than "
                f"DATALOADER.MAX_UNREADABLE_SHARE ({limit}) allows. The last: {messages[-1]}"
            )

    def taught_vectors(self) -> dict[str, torch.Tensor] | None:
        """A caption's word never replaces what an earlier run has learned from boxes."""
        if (taught := self.method.taught_vectors()) is None:
            return None
        boxed, own = set(map(normalize_name, self.saw["boxes"])), set(self.data.class_names)
        return {name: row for name, row in taught.items() if name in own or name not in boxed}

    def save(self, path: Path) -> None:
        if distributed.is_main():
            with self.average.in_place() as unaveraged:
                self._write(path, unaveraged)

    def _write(self, path: Path, unaveraged: list[torch.Tensor]) -> None:
        extras = self.method.extras.items()
        training: dict[str, Any] = {
            "step": self.step,
            "data": self.data.sizes,
            "digests": self.data.digests,
            "unreadable": {source: sorted(known) for source, known in self.unreadable.items()},
            "solver": self.solver.state_dict(),
            "extras": self.idle_extras | {name: extra.state_dict() for name, extra in extras},
            "new_extras": self.new_extras,
            "unaveraged": unaveraged,
            "hooks": self.hook_states,
            "concepts": self.method.concepts.as_dict(),
        }
        method = self.method
        student = student_content(
            self.cfg, method.detector, self.saw, method.text_encoder, self.taught_vectors()
        )
        write_checkpoint(path, student | {"earlier": self.earlier, "training": training})


def _teaches_other_names(before: Checkpoint, cfg: CfgNode, data: TrainingData) -> bool:
    """Than the stage before did. Its vectors go with its own heads, so that model must be kept."""
    is_same_stage = before.config.STAGES == cfg.STAGES
    return not is_same_stage and not set(before.taught or ()) <= set(data.class_names)


def _what_is_seen(cfg: CfgNode, data: TrainingData, before: dict[str, Any]) -> dict[str, Any]:
    """Over this stage and all that led to its starting weights."""
    boxes_of = before.get("boxes_of", [])  # None: unknown, as in an imported model
    adds_names = cfg.CONCEPTS.ADD_TEST_NAMES or bool(cfg.CONCEPTS.EXTRA_NAMES)
    uses_test_names = adds_names and "captions" in cfg.SOLVER.SOURCES
    uses_test_names |= bool(cfg.LABELLING.CLASSES and cfg.DATASETS.UNLABELLED)
    labellers = list(before.get("labellers", []))
    for dataset in data.model_labelled:
        labellers += [own for own in dataset.labellers or () if own not in labellers]
    labelled = [name for dataset in data.model_labelled for name in dataset.class_names]
    pretrained = (own.get("pretrained_detector") for own in [before, *labellers])
    return {
        "datasets": list(dict.fromkeys([*before.get("datasets", []), *data.sizes])),
        "boxes_of": None if boxes_of is None else list(dict.fromkeys(boxes_of + data.boxed_names)),
        # Stages see the same data again, so counts are not added up.
        "boxes": before.get("boxes", {}) | dict(data.box_counts),
        "mentions": before.get("mentions", {}) | data.concepts.counts,
        "test_names_in_concepts": uses_test_names or before.get("test_names_in_concepts", False),
        "pretrained_detector": next(filter(None, pretrained), None),
        "model_labelled": list(dict.fromkeys([*before.get("model_labelled", []), *labelled])),
        "labellers": labellers,
    }
