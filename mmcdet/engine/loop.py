"""One stage's steps, with all that happens between them: logs, hooks, saves, scores and signals."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils.events import EventStorage

from mmcdet.engine.feed import STOP_SIGNALS, Step
from mmcdet.engine.hooks import HookedTrainer
from mmcdet.engine.progress import Progress
from mmcdet.engine.scalars import Scalars
from mmcdet.engine.trainer import Trainer
from mmcdet.utils import distributed
from mmcdet.utils.errors import UserError

logger = logging.getLogger(__name__)

Validate = Callable[[int], dict[str, float]]  # scores the checkpoint of so many steps


def train_stage(
    trainer: Trainer,
    checkpoint: Path,
    offset: int,
    title: str,
    hooks: Sequence[HookBase],
    validate: Validate,
) -> None:
    with contextlib.ExitStack() as stack:
        progress = None
        if distributed.is_main():
            progress = Progress(trainer.cfg, title, offset, trainer.step, trainer.num_steps)
            stack.enter_context(progress)
        storage = stack.enter_context(progress.storage if progress else EventStorage())
        hooked = HookedTrainer(trainer, offset, storage, hooks)
        loop = _Loop(trainer, hooked, progress, checkpoint, validate)
        # A run may have been killed between a save and its scores.
        if trainer.step and not distributed.gather(progress and progress.is_scored)[0]:
            loop.score_if_due()
        with _catching_stop_signals() as caught:
            hooked.before_train()
            loop.run(caught)
            stop_signal = max(distributed.gather(caught()))  # the others wait here for the save
        if trainer.step == trainer.num_steps and not stop_signal:
            loop.score_if_due()
        hooked.after_train()
    if stop_signal:
        _stop(stop_signal, trainer.step)
    for source, messages in trainer.unreadable.items():
        if messages:
            logger.warning("%d unreadable images with %s were replaced.", len(messages), source)


class _Loop:
    def __init__(
        self,
        trainer: Trainer,
        hooked: HookedTrainer,
        progress: Progress | None,
        checkpoint: Path,
        validate: Validate,
    ) -> None:
        self.trainer = trainer
        self.hooked = hooked
        self.progress = progress
        self.checkpoint = checkpoint
        self.validate = validate
        self.unread: list[tuple[int, Scalars]] = []

    def run(self, caught: Callable[[], int]) -> None:
        trainer, solver = self.trainer, self.trainer.cfg.SOLVER
        ended_at = asked_at = time.perf_counter()
        with contextlib.closing(trainer.remaining_steps(caught)) as steps:
            for step in steps:
                # Several ranks must stop at one step, so they go by what they have told each other.
                if step.stop_signal if distributed.world_size() > 1 else caught():
                    break
                self._take(step, ended_at, asked_at)
                is_saved = trainer.step % solver.CHECKPOINT_PERIOD == 0 or self._is_score_due()
                ended_at = time.perf_counter()
                if is_saved or trainer.step % solver.LOG_PERIOD == 0:
                    self._log()  # its wait for the device counts towards the next step's time
                if is_saved and trainer.step < trainer.num_steps:
                    self._save()
                    self.score_if_due()
                    ended_at = time.perf_counter()
                asked_at = time.perf_counter()
            self._log()
            self._save()

    def _take(self, step: Step, ended_at: float, asked_at: float) -> None:
        data_time = time.perf_counter() - asked_at
        self.hooked.before_step()
        scalars = self.trainer.take_step(step)
        scalars.on_host |= {"data_time": data_time, "time": time.perf_counter() - ended_at}
        self.unread.append((self.trainer.step, scalars))
        if self.hooked.hooks:  # they expect this step's losses in the storage
            self._log(before_report=self.hooked.after_step)
        self.hooked.iter += 1

    def _log(self, before_report: Callable[[], None] = lambda: None) -> None:
        """Raises if a step was not finite, so that it is never saved."""
        for number, scalars in self.unread:
            values = scalars.read()
            if self.progress:
                self.progress.record(number, values)
            before_report()
            if self.progress:
                self.progress.report(number)
        self.unread.clear()

    def _save(self) -> None:
        self.trainer.hook_states = self.hooked.state_dict().get("hooks", {})
        self.trainer.save(self.checkpoint)

    def _is_score_due(self) -> bool:
        trainer, period = self.trainer, self.trainer.cfg.TEST.EVAL_PERIOD
        is_on = bool(period and trainer.cfg.DATASETS.TEST)
        return is_on and (trainer.step % period == 0 or trainer.step == trainer.num_steps)

    def score_if_due(self) -> None:
        if self._is_score_due():
            _score(self.validate, self.trainer.step, self.progress)


def score_finished_stage(cfg: CfgNode, offset: int, num_steps: int, validate: Validate) -> None:
    """If a run was stopped between the stage's last save and the scores that were due then."""
    if not (cfg.TEST.EVAL_PERIOD and cfg.DATASETS.TEST and num_steps):
        return
    with contextlib.ExitStack() as stack:
        progress = None
        if distributed.is_main():
            progress = stack.enter_context(Progress(cfg, "", offset, num_steps, num_steps))
        if not distributed.gather(progress and progress.is_scored)[0]:
            _score(validate, num_steps, progress)


def _score(validate: Validate, step: int, progress: Progress | None) -> None:
    distributed.wait_for_all()  # for the save
    start = time.perf_counter()
    scores = validate(step)
    if progress and step:
        progress.write_scores(step, scores, time.perf_counter() - start)


def _stop(stop_signal: int, step: int) -> None:
    if stop_signal == signal.SIGTERM:
        raise UserError(f"Terminated, and saved after step {step}. Use --resume.")
    logger.warning("Interrupted, and saved after step %d. Use --resume.", step)
    raise KeyboardInterrupt


@contextlib.contextmanager
def _catching_stop_signals() -> Iterator[Callable[[], int]]:
    """Gives the highest signal so far, or 0. A second Ctrl-C stops at once, without saving."""
    caught = [0]

    def catch(number: int, _: object) -> None:
        if number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        caught.append(number)

    before = {number: signal.signal(number, catch) for number in STOP_SIGNALS}
    try:
        yield lambda: max(caught)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
