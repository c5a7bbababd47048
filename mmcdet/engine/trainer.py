"""One stage's model and solver, and taking a step with them."""

import logging
import math
import signal
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from mmcdet.config import with_overrides
from mmcdet.data.ahead import read_ahead
from mmcdet.data.samples import SampleText
from mmcdet.data.sources import TrainingData
from mmcdet.data.steps import MAX_REPLACEMENT_TRIES, Share, Steps, loader
from mmcdet.engine import distributed
from mmcdet.engine.checkpoints import Checkpoint, student_content, write_checkpoint
from mmcdet.engine.imagenet import load_imagenet_weights, read_imagenet_weights
from mmcdet.engine.names import NameEmbedder, NameVectors
from mmcdet.engine.solver import Solver
from mmcdet.engine.step import accumulate_gradients
from mmcdet.errors import UserError
from mmcdet.modeling.detector import build_detector
from mmcdet.modeling.feature_cache import cache_features_on_disk
from mmcdet.modeling.method import Batch, Method, build_method
from mmcdet.seeds import derive_seed
from mmcdet.text.encoders import build_text_encoder

logger = logging.getLogger(__name__)

FILES_NAMED = 64
WORKER_GRACE_SECONDS = 25


class Diverged(UserError):
    """A loss or gradient is not finite. The weights are still those of the step before."""


@dataclass
class _Announcement:
    """What a rank tells the others of its share of a source."""

    texts: list[SampleText]
    files: list[str]
    unreadable: list[str]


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


def _outlive_sigterm(worker: int) -> None:
    """A scheduler signals every process. A loader worker that died at once would abort the save."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(WORKER_GRACE_SECONDS))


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
            self.method = self._build_method(start, imagenet)
        distributed.copy_from_main(w for w in self.method.parameters() if w.requires_grad)
        self.saw = _what_is_seen(cfg, data, start.content["saw"] if start else {})
        # The model that still answers for the classes that this run does not teach.
        self.earlier = start.content.get("earlier") if start and not address else None
        if start and address and cfg.MODEL.KEEP_START:
            self.earlier = start.student
        self.solver = Solver(cfg.SOLVER, self.method, self.num_steps)
        self.embedder = NameEmbedder(self.method.text_encoder)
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
        vectors = NameVectors(
            lambda: encoder, device, start.stored_vectors(cfg) if start else {}, encoder.width
        )
        detector.to(device).set_training_vocabulary(names, vectors)
        cache_features_on_disk(detector)

        method = build_method(cfg, detector, encoder, self.data.concepts)
        if unsupported := set(cfg.SOLVER.SOURCES) - method.objectives.keys():
            raise UserError(
                f"SOLVER.SOURCES: {cfg.MODEL.METHOD} cannot train on {min(unsupported)}."
            )
        for name, weights in start.training.get("extras", {}).items() if start else ():
            if start and name in method.extras:
                start.restore(method.extras[name], weights)
        return method.to(device).train()

    def resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.training
        self.step = state["step"]
        self.solver.load_state_dict(state["solver"])
        self.unreadable |= {
            source: set(messages) for source, messages in state["unreadable"].items()
        }
        if state["data"] != self.data.sizes:
            logger.warning(
                "The data has changed, and so will its order. Images before: %s. Now: %s.",
                *(state["data"], self.data.sizes),
            )

    def remaining_steps(self) -> Generator[list[Share]]:
        steps, workers = range(self.step, self.num_steps), self.cfg.DATALOADER.NUM_WORKERS
        loaded = loader(self.steps, steps, workers, worker_init_fn=_outlive_sigterm)
        # Even a finished batch takes milliseconds to receive, since the busy worker must answer.
        yield from read_ahead(iter(loaded)) if workers else loaded

    def take_step(self, shares: Sequence[Share]) -> dict[str, float]:
        scalars = self.compute_gradients(shares)
        scalars["lr"] = self.solver.rate(self.step)
        self.solver.update(self.step)
        self.step += 1
        return scalars

    def compute_gradients(self, shares: Sequence[Share]) -> dict[str, float]:
        """Leaves the step's gradients on the weights, and gives its losses and diagnostics."""
        scalars: dict[str, float] = {"total_loss": 0.0}
        step_files = []
        for share, (texts, files) in zip(shares, self._exchange(shares), strict=True):
            objective, counts = self.method.objectives[share.source], self.data.image_counts
            batch = Batch(share.seed, texts, self.embedder, counts)
            losses = accumulate_gradients(
                objective, share, batch, self.solver.precision, len(shares)
            )
            self.embedder.backward()
            named = losses.terms | losses.diagnostics
            values = [
                value.detach().float() for value in [losses.total(len(shares)), *named.values()]
            ]
            total, *own = torch.stack(values).tolist()
            scalars.update(zip(named, own, strict=True), total_loss=scalars["total_loss"] + total)
            for name in losses.terms:
                self._check_finite(name, scalars[name], files)
            step_files += files
        norm = self.solver.finish_gradients()
        if math.isfinite(norm) or not self.solver.scaler.is_enabled():  # float16 skips such steps
            self._check_finite("the gradient", norm, step_files)
            scalars["gradient_norm"] = norm
        return scalars

    def _check_finite(self, name: str, value: float, files: Sequence[str]) -> None:
        if not math.isfinite(value):
            more = [f"and {len(files) - FILES_NAMED} more"] * (len(files) > FILES_NAMED)
            raise Diverged(
                f"Step {self.step + 1} of {self.cfg.STAGES[0]}: {name} is {value}, on these images:"
                + "".join(f"\n  {file}" for file in [*files[:FILES_NAMED], *more])
                + "\nThe last checkpoint is intact. Check their annotations, or lower "
                "SOLVER.BASE_LR, and go on with --resume."
            )

    def _exchange(self, shares: Sequence[Share]) -> list[tuple[list[SampleText], list[str]]]:
        """Each source's texts and files, over all ranks."""
        own = []
        for share in shares:
            samples = [] if share.is_stand_in else share.samples
            texts, files = [s.text for s in samples], [s.file for s in samples]
            own.append(_Announcement(texts, files, share.unreadable))
        batches = []
        for share, parts in zip(shares, zip(*distributed.gather(own), strict=True), strict=True):
            texts = [text for part in parts for text in part.texts]
            self._count_unreadable(
                share, [m for part in parts for m in part.unreadable], len(texts)
            )
            batches.append((texts, [file for part in parts for file in part.files]))
        return batches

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

    def save(self, path: Path) -> None:
        if not distributed.is_main():
            return
        training: dict[str, Any] = {
            "step": self.step,
            "data": self.data.sizes,
            "unreadable": {source: sorted(known) for source, known in self.unreadable.items()},
            "solver": self.solver.state_dict(),
            "extras": {name: extra.state_dict() for name, extra in self.method.extras.items()},
            "concepts": self.method.concepts.as_dict(),
        }
        student = student_content(
            self.cfg, self.method.detector, self.saw, self.method.text_encoder
        )
        write_checkpoint(path, student | {"earlier": self.earlier, "training": training})


def _what_is_seen(cfg: CfgNode, data: TrainingData, before: dict[str, Any]) -> dict[str, Any]:
    """Over this stage and all that led to its starting weights."""
    boxes_of = before.get("boxes_of", [])  # None: unknown, as in an imported model
    adds_names = cfg.CONCEPTS.ADD_TEST_NAMES or bool(cfg.CONCEPTS.EXTRA_NAMES)
    uses_test_names = adds_names and "captions" in cfg.SOLVER.SOURCES
    return {
        "datasets": list(dict.fromkeys([*before.get("datasets", []), *data.sizes])),
        "boxes_of": None if boxes_of is None else list(dict.fromkeys(boxes_of + data.boxed_names)),
        # Stages see the same data again, so counts are not added up.
        "boxes": before.get("boxes", {}) | dict(data.box_counts),
        "mentions": before.get("mentions", {}) | data.concepts.counts,
        "test_names_in_concepts": uses_test_names or before.get("test_names_in_concepts", False),
    }
