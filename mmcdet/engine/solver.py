"""From gradients to new weights: the optimiser, its schedule, clipping and mixed precision."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.solver import build_lr_scheduler
from torch import nn

from mmcdet.engine.gradients import Gradients
from mmcdet.engine.step import Precision
from mmcdet.methods.base import Method
from mmcdet.utils import devices
from mmcdet.utils.errors import UserError

NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm2d)


def rate_schedule(solver: CfgNode, num_steps: int) -> Callable[[int], float]:
    """Detectron2's scheduler, as the factor of each step's rate, with no state to save."""
    stock = get_cfg()
    for key in ("LR_SCHEDULER_NAME", "GAMMA", "WARMUP_FACTOR", "WARMUP_ITERS", "WARMUP_METHOD"):
        stock.SOLVER[key] = solver[key]
    stock.SOLVER.MAX_ITER = max(num_steps, solver.WARMUP_ITERS + 1)
    stock.SOLVER.STEPS = sorted({step for step in solver.STEPS if 0 < step < num_steps})
    # Detectron2 squeezes the warm-up into a shorter run, which makes a few trial steps diverge.
    if num_steps <= solver.WARMUP_ITERS:
        stock.SOLVER.LR_SCHEDULER_NAME, stock.SOLVER.STEPS = "WarmupMultiStepLR", []
    scheduler = build_lr_scheduler(stock, torch.optim.SGD([torch.zeros(())], lr=1.0))

    def factor(step: int) -> float:
        scheduler.last_epoch = min(step, stock.SOLVER.MAX_ITER - 1)
        return scheduler.get_lr()[0]

    return factor


class Solver:
    def __init__(self, settings: CfgNode, method: Method, num_steps: int) -> None:
        self.settings = settings
        self.factor = rate_schedule(settings, num_steps)
        device = method.detector.device
        groups = _parameter_groups(settings, method)
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(groups, momentum=settings.MOMENTUM, fused=True)
            if settings.OPTIMIZER == "SGD"
            else torch.optim.AdamW(groups, betas=(settings.MOMENTUM, 0.999), fused=True)
        )
        self._rates = [group["lr"] for group in groups]

        # Gradients are views of one tensor, so checking and clipping are one call each.
        self.text_weights = [w for w in method.text_encoder.parameters() if w.requires_grad]
        of_text = set(self.text_weights)
        weights = [w for w in method.parameters() if w.requires_grad and w not in of_text]
        self.gradients = Gradients(weights[::-1] + self.text_weights[::-1], device)
        if settings.OPTIMIZER == "SGD":  # left uninitialised if the first step is skipped
            for weight in weights + self.text_weights:
                self.optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        self._has_diverged = torch.zeros((), dtype=torch.bool, device=device)

        dtype = _autocast_dtype(settings.AMP, device)
        self.scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
        self.precision = Precision(lambda: devices.autocast(device, dtype), self.scaler.scale)

    def rate(self, step: int) -> float:
        return self.settings.BASE_LR * self.factor(step)

    def finish_gradients(self, loss: torch.Tensor) -> torch.Tensor:
        """Sum them over the ranks, undo the loss scale, and clip. Gives their norm before that.

        Once a step is not finite, the device skips it and all later ones, so the host need not look
        at each. In float16, a gradient that overflows is ordinary, and only its step is skipped.
        """
        self.gradients.finish_sums()
        self.scaler.unscale_(self.optimizer)
        values, norm = self.gradients.values, self.gradients.norm()
        self._has_diverged |= ~(loss if self.scaler.is_enabled() else loss + norm).isfinite()
        vars(self.optimizer)["found_inf"] = (self._has_diverged | ~norm.isfinite()).float()
        clip = self.settings.CLIP_GRADIENTS
        if clip.ENABLED and clip.CLIP_TYPE == "value":
            values.clamp_(-clip.CLIP_VALUE, clip.CLIP_VALUE)
        elif clip.ENABLED:
            values.mul_((clip.CLIP_VALUE / norm).where(norm > clip.CLIP_VALUE, 1))
        return norm

    def update(self, step: int) -> None:
        factor = self.factor(step)
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        self.optimizer.step()  # a fused one does nothing where `found_inf` is set
        self.scaler.update()
        self.gradients.values.zero_()

    def _layout(self) -> list[Any]:
        groups = self.optimizer.param_groups
        return [
            self.settings.OPTIMIZER,
            *(list(w.shape) for group in groups for w in group["params"]),
        ]

    def state_dict(self) -> dict[str, Any]:
        moments = self.optimizer.state_dict()["state"]
        return {"layout": self._layout(), "moments": moments, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rates and decays stay the config's, which may have been changed for the resumed run."""
        if state["layout"] != self._layout():
            raise UserError(
                "The optimiser, or which weights it trains, has changed, so this stage cannot be "
                "resumed. Restore the config, or start a new run from its last.pth."
            )
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def _parameter_groups(settings: CfgNode, method: Method) -> list[dict[str, Any]]:
    parts = method.rate_factors | {method.text_encoder: settings.TEXT_LR_FACTOR}
    part_of = {module: part for part in parts for module in part.modules()}
    groups: dict[tuple[nn.Module | None, bool], list[nn.Parameter]] = {}
    for module in method.modules():
        for weight in module.parameters(recurse=False):
            if weight.requires_grad:
                kind = (part_of.get(module), isinstance(module, NORMS))
                groups.setdefault(kind, []).append(weight)
    decays = settings.WEIGHT_DECAY, settings.WEIGHT_DECAY_NORM
    own_decays: Mapping[Any, float] = method.weight_decays
    return [
        {
            "params": weights,
            "lr": settings.BASE_LR * (1 if part is None else parts[part]),
            "weight_decay": own_decays.get(part, decays[is_norm]),
        }
        for (part, is_norm), weights in groups.items()
    ]


def _autocast_dtype(amp: CfgNode, device: torch.device) -> torch.dtype:
    is_on = amp.ENABLED and device.type == "cuda"
    return devices.autocast_dtype(amp.DTYPE if is_on else "float32", device)
