"""From gradients to new weights: the optimiser, its schedule, clipping and mixed precision."""

import math
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import nn

from mmcdet.engine import distributed
from mmcdet.engine.step import Precision
from mmcdet.errors import UserError
from mmcdet.modeling.method import Method

NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm2d)


def rate_factor(solver: CfgNode, step: int, num_steps: int) -> float:
    """Detectron2's schedules, as a function of the step alone."""

    def decayed(step: int) -> float:
        if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
            return 0.5 * (1 + math.cos(math.pi * step / num_steps))
        return solver.GAMMA ** sum(step >= milestone for milestone in solver.STEPS)

    warmup = solver.WARMUP_ITERS
    if step >= warmup:
        return decayed(step)
    # Detectron2 squeezes the warm-up into a shorter run, which makes a few trial steps diverge.
    peak = decayed(warmup) if warmup < num_steps else 1.0
    return solver.WARMUP_FACTOR + (peak - solver.WARMUP_FACTOR) * step / warmup


class Solver:
    def __init__(self, settings: CfgNode, method: Method, num_steps: int) -> None:
        self.settings = settings
        self.num_steps = num_steps
        device = method.detector.device
        groups = _parameter_groups(settings, method)
        self.optimizer: torch.optim.Optimizer = (
            torch.optim.SGD(groups, momentum=settings.MOMENTUM, fused=True)
            if settings.OPTIMIZER == "SGD"
            else torch.optim.AdamW(groups, betas=(settings.MOMENTUM, 0.999), fused=True)
        )
        self._rates = [group["lr"] for group in groups]

        # Gradients are views of one tensor, so summing, checking and clipping are one call each.
        weights = [weight for group in groups for weight in group["params"]]
        sizes = [weight.numel() for weight in weights]
        self.gradients = torch.zeros(sum(sizes), device=device)
        for weight, part in zip(weights, self.gradients.split(sizes), strict=True):
            weight.grad = part.as_strided(weight.shape, weight.stride())
            if settings.OPTIMIZER == "SGD":  # left uninitialised if float16 skips the first step
                self.optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

        dtype = _autocast_dtype(settings.AMP, device)
        self.scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)
        self.precision = Precision(
            lambda: torch.autocast(device.type, dtype, enabled=dtype is not None), self.scaler.scale
        )

    def rate(self, step: int) -> float:
        return self.settings.BASE_LR * rate_factor(self.settings, step, self.num_steps)

    def finish_gradients(self) -> float:
        """Sum them over the ranks, undo the loss scale, and clip. Gives their norm before that."""
        distributed.add_over_ranks(self.gradients)
        self.scaler.unscale_(self.optimizer)
        norm = _norm(self.gradients)
        clip = self.settings.CLIP_GRADIENTS
        if clip.ENABLED and clip.CLIP_TYPE == "value":
            self.gradients.clamp_(-clip.CLIP_VALUE, clip.CLIP_VALUE)
        elif clip.ENABLED and norm > clip.CLIP_VALUE:
            self.gradients.mul_(clip.CLIP_VALUE / norm)
        return norm

    def update(self, step: int) -> None:
        factor = rate_factor(self.settings, step, self.num_steps)
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * factor
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.gradients.zero_()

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


def _norm(values: torch.Tensor) -> float:
    """In pieces: on a CPU, `vector_norm` of a hundred million float32s is 1% too small."""
    return torch.stack([part.dot(part) for part in values.split(2**20)]).sum().sqrt().item()


def _parameter_groups(settings: CfgNode, method: Method) -> list[dict[str, Any]]:
    text_modules = set(method.text_encoder.modules())
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for module in method.modules():
        for weight in module.parameters(recurse=False):
            if weight.requires_grad:
                kind = (module in text_modules, isinstance(module, NORMS))
                groups.setdefault(kind, []).append(weight)
    return [
        {
            "params": weights,
            "lr": settings.BASE_LR * (settings.TEXT_LR_FACTOR if is_text else 1),
            "weight_decay": settings.WEIGHT_DECAY_NORM if is_norm else settings.WEIGHT_DECAY,
        }
        for (is_text, is_norm), weights in groups.items()
    ]


def _autocast_dtype(amp: CfgNode, device: torch.device) -> torch.dtype | None:
    if not amp.ENABLED or device.type != "cuda":
        return None
    if amp.DTYPE != "auto":
        return getattr(torch, amp.DTYPE)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float16
