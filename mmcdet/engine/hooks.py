"""Detectron2's hooks, around a stage's steps."""

from collections.abc import Sequence

from detectron2.engine import HookBase, TrainerBase
from detectron2.utils.events import EventStorage
from detectron2.utils.registry import Registry

from mmcdet.engine.trainer import Trainer
from mmcdet.modeling.registries import registered

HOOK_REGISTRY = Registry("HOOK")  # each is called with a stage's config, and gives a `HookBase`


class HookedTrainer(TrainerBase):
    """What a hook sees as `self.trainer`. Iterations count through the whole run."""

    def __init__(
        self, trainer: Trainer, offset: int, storage: EventStorage, given: Sequence[HookBase]
    ) -> None:
        super().__init__()
        self.cfg, self.storage = trainer.cfg, storage
        self.method, self.model = trainer.method, trainer.method.detector
        self.optimizer = trainer.solver.optimizer
        names = self.cfg.SOLVER.HOOKS
        listed = [registered(HOOK_REGISTRY, "SOLVER.HOOKS", name)(self.cfg) for name in names]
        self.hooks = [*listed, *given]
        self.register_hooks(self.hooks)
        self.load_state_dict({"iteration": offset + trainer.step, "hooks": trainer.hook_states})
        self.start_iter, self.max_iter = self.iter, offset + trainer.num_steps
